"""The transformers tokenizer that the functions return. It imports transformers, so import it late."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast  # unlike AutoTokenizer, it does not import PyTorch

from tokenmill.tokenizer.saving import config_text


class PortableTokenizerFast(PreTrainedTokenizerFast):
    """The generic class, except that what it saves also loads under transformers 4."""

    def _save_pretrained(self, save_directory: Any, file_names: tuple[str, ...], *args: Any, **options: Any) -> Any:
        """`save_pretrained` calls this between writing the settings and pushing them to the Hub."""
        path = Path(file_names[0])
        config = json.loads(path.read_bytes()) | {"model_input_names": self.model_input_names}
        bare = Tokenizer(models.BPE())  # writing and parsing the vocabulary too would double the time of saving
        bare.pre_tokenizer = self.backend_tokenizer.pre_tokenizer
        path.write_bytes(config_text(config, json.loads(bare.to_str())["pre_tokenizer"]).encode())
        return super()._save_pretrained(save_directory, file_names, *args, **options)
