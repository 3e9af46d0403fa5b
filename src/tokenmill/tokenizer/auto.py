"""What `AutoTokenizer` loads for a Hub id or a folder.

Importing it imports PyTorch, which would cost a run seconds, and memory to its end. So unless PyTorch is loaded
already, it runs in a child process that cannot see PyTorch.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tokenmill.tokenizer.backend import parse_backend
from tokenmill.tokenizer.settings import settings_of_object

_PROBES = ("In 2024, it's 1234.56 km to the Café!", " two  spaces\n\n\tand a tab ", "ਪੰਜਾਬੀ 東京 ﬁx_camelCase(🦙)")


def describe_pretrained(name: str) -> dict[str, Any]:
    """Either an `error`, or the tokenizer's `json`, its `settings`, and whether it `differs` from its own file."""
    if "torch" in sys.modules or importlib.util.find_spec("torch") is None:
        return _describe(name)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}
    child = subprocess.run([sys.executable, "-P", "-m", __name__, name], capture_output=True, env=environment)
    if child.returncode:
        complaint = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return {"error": complaint or f"the loader ended with status {child.returncode}"}
    return json.loads(child.stdout.splitlines()[-1])


def unpadded_json(backend: Tokenizer) -> str:
    """Serialise with padding and truncation cleared. The caller's object stays as it is."""
    if backend.padding or backend.truncation:
        backend = parse_backend(backend.to_str())
        backend.no_padding()
        backend.no_truncation()
    return backend.to_str()


def _describe(name: str) -> dict[str, Any]:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # a bad file or id surfaces as almost any type
        return {"error": str(error).strip().partition("\n")[0] or type(error).__name__}
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return {"error": f"its class, {type(tokenizer).__name__}, is not built on the tokenizers library"}
    differs = _splits_unlike_its_file(name, backend)
    return {"json": unpadded_json(backend), "settings": settings_of_object(tokenizer), "differs": differs}


def _splits_unlike_its_file(name: str, backend: Tokenizer) -> bool:
    from huggingface_hub import try_to_load_from_cache

    path = Path(name, "tokenizer.json") if os.path.isdir(name) else try_to_load_from_cache(name, "tokenizer.json")
    if not isinstance(path, str | Path) or not os.path.isfile(path):
        return False
    spec = json.loads(Path(path).read_bytes())
    steps = {step: spec.get(step) for step in ("normalizer", "pre_tokenizer")}
    written = Tokenizer.from_str(json.dumps(steps | {"model": {"type": "WordLevel", "vocab": {}, "unk_token": ""}}))
    return any(_words(written, text) != _words(backend, text) for text in _PROBES)


def _words(tokenizer: Tokenizer, text: str) -> list[str]:
    if tokenizer.normalizer is not None:
        text = tokenizer.normalizer.normalize_str(text)
    if tokenizer.pre_tokenizer is None:
        return [text]
    return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    print("\n" + json.dumps(_describe(sys.argv[1])))
