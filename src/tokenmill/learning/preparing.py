"""Fitting a base to a job, and refusing what cannot work, before any text is read."""

from tokenizers import AddedToken, Tokenizer

from tokenmill.errors import TokenmillError
from tokenmill.job import Job
from tokenmill.learning.initial_vocabulary import distinct, falls_back_to_bytes, least_size, reserved_tokens
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.configuration import complete_settings, named_tokens

_BEFORE_TIMESTAMPS = "<|notimestamps|>"


def prepare_base(base: Base, job: Job, *, pruning: bool = False) -> Base:
    """Add the job's special tokens, so that counting cuts them out, and check the job's sizes."""
    if pruning:
        base = base.with_file_steps()
        _check_prunable(base, job)
        return base
    base = _with_special_tokens(base.with_file_steps(), job.special_tokens)
    _check_takes_settings(base, job)
    if job.new_tokens:
        _check_extensible(base, job.new_tokens)
    else:
        _check_size(base, min(job.vocab_size))
    return base


def _with_special_tokens(base: Base, tokens: list[str]) -> Base:
    if "" in tokens:
        raise TokenmillError("A special token cannot be empty. Give each one its text, like <|tool|>.")
    named = named_tokens(base.config)
    extra = [*base.config.get("extra_special_tokens", []), *(token for token in distinct(tokens) if token not in named)]
    config = complete_settings(base.config | {"extra_special_tokens": extra})
    # A role can be given to a token that was never added: `tokenizer.pad_token = "<pad>"`.
    is_special = {token["content"]: token["special"] for token in base.spec["added_tokens"]}
    missing = [token for token in named if token not in is_special]
    missing += [token for token in tokens if not is_special.get(token)]
    if not missing:
        return base if config == base.config else Base(base.name, base.json, config, base.new_special_tokens)
    backend = Tokenizer.from_str(base.json)
    new = [token for token in distinct(missing) if backend.token_to_id(token) is None]
    backend.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in distinct(missing)])
    return Base(base.name, backend.to_str(), config, (*base.new_special_tokens, *new))


def _check_takes_settings(base: Base, job: Job) -> None:
    if job.limit_alphabet and base.byte_level:
        raise TokenmillError(
            f"--limit-alphabet has no effect on {base.name}: the alphabet of a byte-level tokenizer is the 256 bytes. "
            "Leave it out."
        )
    if _BEFORE_TIMESTAMPS in base.added_tokens:
        raise TokenmillError(
            f"{base.name} is Whisper's kind of tokenizer. Its models take every id after {_BEFORE_TIMESTAMPS} for a "
            "timestamp, and new tokens would get such ids. It can only be pruned."
        )


def _check_size(base: Base, size: int) -> None:
    least, reserved = least_size(base), len(reserved_tokens(base))
    if size < least:
        kinds = "special and byte tokens" if falls_back_to_bytes(base) else "special tokens"
        rest = f", and its bytes {least - reserved:,}" if least - reserved > 1 else ""
        raise TokenmillError(
            f"A vocabulary of {size:,} is too small for {base.name}: its {kinds} take {reserved:,} of the ids{rest}. "
            f"The least is --vocab-size {least}."
        )


def _check_extensible(base: Base, new_tokens: int) -> None:
    kind = base.spec["model"]["type"]
    if kind != "BPE" or not (base.byte_level or falls_back_to_bytes(base)):
        what = "a BPE model that is neither" if kind == "BPE" else f"a {kind} model"
        raise TokenmillError(
            f"Only byte-level or byte-fallback BPE can be extended, and {base.name} is {what}. "
            "Train a new tokenizer like it instead, with `tokenmill train --like`."
        )
    if len(base.new_special_tokens) > new_tokens:
        raise TokenmillError(
            f"The {len(base.new_special_tokens)} new special tokens count among the {new_tokens} new tokens. "
            "Raise --new-tokens."
        )


def _check_prunable(base: Base, job: Job) -> None:
    from tokenmill.learning.pruning.reach import required_tokens

    if base.spec["model"]["type"] == "WordLevel":
        raise TokenmillError(
            f"{base.name} is a WordLevel model, which cannot spell a word once its token is gone. Only BPE, WordPiece "
            "and Unigram can be pruned. Train a smaller one instead, with `tokenmill train --like`."
        )
    if max(job.vocab_size) > (size := len(base.token_ids())):
        raise TokenmillError(
            f"{base.name} has {size:,} tokens, so it cannot be pruned to {max(job.vocab_size):,}. Lower --vocab-size, "
            "or add tokens with `tokenmill extend`."
        )
    if min(job.vocab_size) < (least := len(required_tokens(base))):
        raise TokenmillError(
            f"A vocabulary of {min(job.vocab_size):,} is too small for {base.name}: it has to keep its special, added "
            f"and byte tokens, and the characters without which text would be lost. The least is --vocab-size {least}."
        )
