"""Making a `tokenizers` object from JSON, with Unigram's scores as they are written.

The parser of `tokenizers` misreads the last bit of long numbers, such as a quarter of T5's scores. Pieces that tie, as
in a row of dashes, then come in another order. `AutoTokenizer` hands such scores over as floats, and so do we.
"""

import json

from tokenizers import Tokenizer, models

from tokenmill.errors import TokenmillError


def parse_backend(text: str) -> Tokenizer:
    backend = Tokenizer.from_str(text)
    restore_scores(backend, text)
    return backend


def restore_scores(backend: Tokenizer, text: str) -> None:
    """`backend` was parsed from `text`."""
    if isinstance(backend.model, models.Unigram):
        model = json.loads(text)["model"]
        pieces = [(piece, score) for piece, score in model["vocab"]]
        backend.model = models.Unigram(pieces, model.get("unk_id"), model.get("byte_fallback", False))


def encoding_error(error: Exception) -> TokenmillError:
    """What to tell the user when `tokenizers` fails on a text."""
    if "unk" not in str(error).lower():
        return TokenmillError(f"The tokenizer cannot encode this text: {error}.")
    return TokenmillError(
        "The text has a character or word that the tokenizer does not know, and the tokenizer's unknown token is "
        f"missing from its vocabulary ({error}). Train it again with the unknown token among its special tokens, or "
        "with `tokenmill train --like`, which includes it."
    )
