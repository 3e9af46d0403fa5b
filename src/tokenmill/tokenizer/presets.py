"""Untrained tokenizers with the published settings of well-known families. They need no download."""

from collections.abc import Callable, Sequence

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tokenmill.tokenizer import patterns
from tokenmill.tokenizer.base import Base, TokenizerJson
from tokenmill.tokenizer.configuration import complete_settings, named_tokens

Preset = tuple[Tokenizer, TokenizerJson]

_END_OF_TEXT = "<|endoftext|>"


def _gpt2() -> Preset:
    tokenizer = _byte_level([_END_OF_TEXT], pattern=None)
    return tokenizer, dict.fromkeys(["bos_token", "eos_token", "unk_token"], _END_OF_TEXT)


def _llama3() -> Preset:
    bos, eos = "<|begin_of_text|>", "<|end_of_text|>"
    special = [bos, eos, "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    tokenizer = _byte_level(special, patterns.LLAMA3, ignore_merges=True)
    tokenizer.post_processor = processors.Sequence([tokenizer.post_processor, _starting_with(bos, special)])
    return tokenizer, {"bos_token": bos, "eos_token": eos}


def _o200k() -> Preset:
    tokenizer = _byte_level([_END_OF_TEXT, "<|endofprompt|>"], patterns.O200K, ignore_merges=True)
    return tokenizer, {"eos_token": _END_OF_TEXT}


def _multilingual() -> Preset:
    return _byte_level([_END_OF_TEXT], patterns.MULTILINGUAL), {"eos_token": _END_OF_TEXT}


def _gemma() -> Preset:
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
    model = models.BPE(_numbered(special), [], unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = _with_special(model, special)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.post_processor = _starting_with("<bos>", special)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    roles = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk")}
    return tokenizer, roles | {"padding_side": "left"}


def _bert() -> Preset:
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    special = list(roles.values())
    tokenizer = _with_special(models.WordPiece(_numbered(special), unk_token="[UNK]"), special)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = _template("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", special)
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer, roles | {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}


def _t5() -> Preset:
    special = ["<pad>", "</s>", "<unk>", *(f"<extra_id_{number}>" for number in range(100))]
    tokenizer = _with_special(models.Unigram([(token, 0.0) for token in special], special.index("<unk>")), special)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Nmt(), normalizers.NFKC()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme="always")]
    )
    tokenizer.post_processor = _template("$A </s>", "$A </s> $B </s>", special)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="always")
    return tokenizer, {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}


PRESETS: dict[str, Callable[[], Preset]] = {
    "gpt2": _gpt2,
    "llama3": _llama3,
    "o200k": _o200k,
    "gemma": _gemma,
    "multilingual": _multilingual,
    "bert": _bert,
    "t5": _t5,
}


def load_preset(name: str) -> Base:
    tokenizer, settings = PRESETS[name]()
    named = named_tokens(settings)
    special = [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
    settings["extra_special_tokens"] = [token for token in special if token not in named]
    return Base(name, tokenizer.to_str(), complete_settings(settings))


def _byte_level(special: Sequence[str], pattern: str | None, ignore_merges: bool = False) -> Tokenizer:
    """With no pattern, the ByteLevel step cuts by GPT-2's."""
    tokenizer = _with_special(models.BPE(_numbered(special), [], ignore_merges=ignore_merges), special)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    tokenizer.pre_tokenizer = (
        pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes]) if pattern else to_bytes
    )
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _with_special(model: models.Model, special: Sequence[str]) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in special])
    return tokenizer


def _numbered(tokens: Sequence[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def _starting_with(bos: str, special: Sequence[str]) -> processors.PostProcessor:
    return _template(f"{bos} $A", f"{bos} $A {bos}:1 $B:1", special)


def _template(single: str, pair: str, special: Sequence[str]) -> processors.PostProcessor:
    used = [(token, number) for token, number in _numbered(special).items() if token in single.split()]
    return processors.TemplateProcessing(single=single, pair=pair, special_tokens=used)
