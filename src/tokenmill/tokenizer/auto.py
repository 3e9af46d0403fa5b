"""What `AutoTokenizer` loads for a Hub id or a folder.

Importing it imports PyTorch, which would cost a run seconds, and memory to its end. So unless PyTorch is loaded
already, it runs in a child process that cannot see PyTorch.
"""

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any, TypedDict

from tokenizers import Tokenizer

from tokenmill.core.processes import ask_module
from tokenmill.tokenizer.base import TokenizerJson, parse_backend
from tokenmill.tokenizer.configuration import settings_of_object
from tokenmill.tokenizer.saving import CONFIG_NAME, GENERIC_CLASSES

Steps = dict[str, TokenizerJson | None]

_STEPS = ("normalizer", "pre_tokenizer", "decoder")
_SENTENCEPIECE_FILES = (
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "spm.model",
)
_PROBES = (
    "In 2024, it's 1234.56 km to the Café!",
    " two  spaces\n\n\tand a tab ",
    "ਪੰਜਾਬੀ 東京 ﬁx_camelCase(🦙)",
    "WE'LL see... ``e\u0301'' a+=b;\r\n//x ٣٤ ½ Привет 한국어 かな\xa0\x07",
)


class Description(TypedDict, total=False):
    """Either an `error`, or the others."""

    error: str
    json: str
    settings: TokenizerJson
    file_steps: Steps | None  # those of its file that it lacks


def describe_pretrained(name: str) -> Description:
    if "torch" in sys.modules or importlib.util.find_spec("torch") is None:
        return _describe(name)
    try:
        return ask_module(__name__, name, variables={"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"})
    except ChildProcessError as error:
        return {"error": str(error)}


def unpadded_json(backend: Tokenizer) -> str:
    """Serialise with padding and truncation cleared. The caller's object stays as it is."""
    if backend.padding or backend.truncation:
        backend = parse_backend(backend.to_str())
        backend.no_padding()
        backend.no_truncation()
    return backend.to_str()


def steps_lost_by_object(tokenizer: Any) -> Steps | None:
    """The steps of the tokenizer.json that a transformers object came from, if its class has replaced them.

    An object that its user has changed since, or loaded with options, is meant as it is.
    """
    name = str(getattr(tokenizer, "name_or_path", None) or "")
    if not name or not (steps := _differing_steps(name, tokenizer.backend_tokenizer)):
        return None
    try:
        untouched = type(tokenizer).from_pretrained(name, local_files_only=True)
    except Exception:  # a folder that has changed since surfaces as almost any type
        return None
    return steps if _split_alike(untouched.backend_tokenizer, tokenizer.backend_tokenizer) else None


def find_model_file(name: str, file: str) -> Path | None:
    """A file of a model's folder, or of a Hub model that is already in the cache."""
    from huggingface_hub import try_to_load_from_cache

    try:
        path = Path(name, file) if os.path.isdir(name) else try_to_load_from_cache(name, file)
    except ValueError:  # the name is no Hub id
        return None
    return Path(path) if isinstance(path, str | Path) and os.path.isfile(path) else None


def _describe(name: str) -> Description:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if type(tokenizer) is not PreTrainedTokenizerFast and _names_generic_class(name):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    except Exception as error:  # a bad file or id surfaces as almost any type
        return {"error": _sentencepiece_fault(name) or str(error).strip().partition("\n")[0] or type(error).__name__}
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return {"error": f"its class, {type(tokenizer).__name__}, is not built on the tokenizers library"}
    steps = _differing_steps(name, backend)
    return {"json": unpadded_json(backend), "settings": settings_of_object(tokenizer), "file_steps": steps}


def _names_generic_class(name: str) -> bool:
    """Then the model was trained with the tokenizer.json as it is, whatever class its config.json brings."""
    path = find_model_file(name, CONFIG_NAME) if find_model_file(name, "tokenizer.json") else None
    return path is not None and json.loads(path.read_bytes()).get("tokenizer_class") in GENERIC_CLASSES


def _sentencepiece_fault(name: str) -> str | None:
    """When transformers cannot read a SentencePiece model it tries it as a tiktoken file, and blames that package."""
    path = next(filter(None, (find_model_file(name, file) for file in _SENTENCEPIECE_FILES)), None)
    if path is None or find_model_file(name, "tokenizer.json"):
        return None
    try:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    except ImportError:
        return f"reading its {path.name} needs `pip install sentencepiece protobuf`"
    try:
        is_model = bool(ModelProto.FromString(path.read_bytes()).pieces)
    except Exception:  # protobuf's DecodeError
        is_model = False
    return None if is_model else f"its {path.name} is damaged, or is not a SentencePiece model"


def _differing_steps(name: str, backend: Tokenizer) -> Steps | None:
    """The steps in the model's tokenizer.json, if they split text differently than `backend` does."""
    if not (path := find_model_file(name, "tokenizer.json")):
        return None
    spec = json.loads(path.read_bytes())
    steps = {step: spec.get(step) for step in _STEPS}
    written = Tokenizer.from_str(json.dumps(steps | {"model": {"type": "WordLevel", "vocab": {}, "unk_token": ""}}))
    if _split_alike(written, backend):
        return None
    spec = json.loads(written.to_str())  # old files leave out fields, which `tokenizers` fills in
    return {step: spec[step] for step in _STEPS}


def _split_alike(first: Tokenizer, second: Tokenizer) -> bool:
    return all(_words(first, text) == _words(second, text) for text in _PROBES)


def _words(tokenizer: Tokenizer, text: str) -> list[str]:
    if tokenizer.normalizer is not None:
        text = tokenizer.normalizer.normalize_str(text)
    if tokenizer.pre_tokenizer is None:
        return [text]
    return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    print("\n" + json.dumps(_describe(sys.argv[1])))
