"""For SentencePiece: a .model file."""

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

from tokenmill.tokenizer.base import Base
from tokenmill.trainers.exports.tokenizer_files.fitting import (
    Exported,
    Misfit,
    TokenType,
    added_token_differences,
    check_no_added_word,
    quoted,
)
from tokenmill.trainers.exports.tokenizer_files.scored import read_spacing, replacement_table, scored_tokens

MODEL_NAME = "tokenizer.model"


def convert(base: Base) -> Exported:
    spacing, model, ids = read_spacing(base), base.spec["model"], base.token_ids()
    if base.unknown_token not in ids:
        raise Misfit("its model has no unknown token, which SentencePiece requires")
    roles = {role: base.config.get(f"{role}_token") for role in ("bos", "eos", "pad")} | {"unk": base.unknown_token}
    proto = ModelProto()
    for token, score, kind in scored_tokens(base, spacing):
        if "\0" in token:
            raise Misfit(f"its token {quoted(token)} holds a NUL character")
        # SentencePiece finds a token in a text only if it is USER_DEFINED, but BOS, EOS and padding have to be CONTROL.
        is_found = kind == TokenType.CONTROL and token not in roles.values()
        proto.pieces.add(piece=token, score=score, type=TokenType.USER_DEFINED if is_found else kind)
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    trainer.model_type = TrainerSpec.BPE if model["type"] == "BPE" else TrainerSpec.UNIGRAM
    trainer.vocab_size, trainer.byte_fallback = len(proto.pieces), model["byte_fallback"]
    for role, spelling in roles.items():
        setattr(trainer, f"{role}_id", ids.get(spelling or "", -1))
        setattr(trainer, f"{role}_piece", spelling or f"<no {role}>")
    normalizer.precompiled_charsmap = replacement_table(spacing)
    normalizer.name = "user_defined" if normalizer.precompiled_charsmap else "identity"
    normalizer.add_dummy_prefix, normalizer.remove_extra_whitespaces = spacing.adds_prefix, spacing.joins_spaces
    content = proto.SerializeToString()
    try:
        SentencePieceProcessor(model_proto=content)
    except (RuntimeError, OSError, ValueError) as error:
        raise Misfit(f"SentencePiece does not accept its vocabulary ({error})") from None
    differences = [*spacing.differences, *added_token_differences(base, leftmost_longest=True)]
    if spacing.adds_prefix and base.added_tokens:
        check_no_added_word(base, base.added_tokens, "SentencePiece marks the spaces around it differently")
        example = quoted(base.added_tokens[-1])
        differences.append(f"Text that spells an added token, such as {example}. Encode around it, and insert its id.")
    elif controls := sorted({token for token in roles.values() if token in base.added_tokens}):
        differences.append(f"Text that spells {' or '.join(map(quoted, controls))}, which it reads as ordinary text.")
    return Exported({MODEL_NAME: content}, differences)
