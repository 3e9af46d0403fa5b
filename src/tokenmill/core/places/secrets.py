"""Keeping passwords and signatures in URLs out of parameters, reports, errors and logs. Light imports only."""

import logging
import os
import re
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import quote, unquote

from tokenmill.errors import TokenmillError

_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*://)"
    r"(?:(?P<user>[^/?]*|[^/?:\[]*:(?!\d+/|\$\{\w+\}/)[^@]*)@)?"  # the second form is a password with a bare / or ?
    r"(?P<place>[^?]*)(?:\?(?P<query>.*))?",
    re.I | re.S,
)
_URL_IN_TEXT = re.compile(r"[a-z][a-z0-9+.-]*://[^\s\"<>]+", re.I)
_REFERENCE = re.compile(r"\$\{(\w+)\}")
_HIDDEN = re.compile(r"\?hidden=([0-9a-f]{12})$")
# Any other query parameter may be a signature, whatever its name.
_HARMLESS = {"dl", "download", "export", "format", "inline", "raw", "ref", "version", "versionid"}
# HTTP clients log each URL in full at level INFO, also the signed ones that a redirect leads to, and at level DEBUG the
# headers of each response.
_SCRUBBED_LOGGERS = (
    *("httpx", "httpx2", "huggingface_hub.utils._http"),
    *("httpcore.http11", "httpcore.http2", "httpcore2.http11", "httpcore2.http2"),
)
_QUIETED_LOGGERS = ("botocore", "aiobotocore")  # these and their children log session tokens at level DEBUG
_SHORTEST_SECRET = 6  # masking anything shorter would garble messages
_hidden: dict[str, str] = {}  # each URL by its mark
_expanded: set[str] = set()  # a reference may stand anywhere in a URL, also in its path


def is_url(source: str) -> bool:
    return _URL.match(source) is not None


def hide_secrets(source: str) -> str:
    """A form of `source` that is safe to show and store. Only this process can undo it."""
    if _HIDDEN.search(source) or (shown := without_secrets(source)) == source:
        return source
    known = (mark for mark, url in _hidden.items() if url == source)
    mark = next(known, uuid.uuid4().hex[:12])  # random, since a hash lets one test guesses
    _hidden[mark] = source
    return f"{shown.partition('?')[0]}?hidden={mark}"


def without_secrets(source: str) -> str:
    """`source` for people. References like ${NAME} stay, since they give nothing away."""
    url = _URL.fullmatch(source)
    if not url:
        return source
    user = f"{url['user']}@" if url["user"] and _is_harmless_user(url["scheme"], url["user"]) else ""
    query = f"?{url['query']}" if url["query"] is not None and _is_harmless_query(url) else ""
    return f"{url['scheme']}{user}{url['place']}{query}"


def unhide(source: str) -> str:
    """Undo `hide_secrets`."""
    hidden = _HIDDEN.search(source) if is_url(source) else None
    if not hidden:
        return source
    if (full := _hidden.get(hidden[1])) is None:
        raise TokenmillError(
            f"The password or query of {without_secrets(source)} was known only to the process that started this job. "
            "Put it in an environment variable, and write ${NAME} in its place in the URL."
        )
    return full


def expand_references(source: str) -> str:
    """Put in the value of each ${NAME}. A password may hold characters that mean something in a URL."""
    url = _URL.fullmatch(source)

    def value(reference: re.Match[str]) -> str:
        if not (text := os.environ.get(reference[1])):
            raise TokenmillError(
                f"{without_secrets(source)} needs the environment variable {reference[1]}. Set it where the job runs."
            )
        _expanded.add(text)
        is_password = (
            url and reference.end() <= url.end("user") and ":" in source[url.start("user") : reference.start()]
        )
        return quote(text, safe="") if is_password else text

    return _REFERENCE.sub(value, source)


def scrub(message: str, url: str = "") -> str:
    """Someone else's `message`, with no secret of `url` or of any URL in it."""
    message = _URL_IN_TEXT.sub(lambda found: without_secrets(found[0]), message)
    pieces = list(_expanded)
    if (parts := _URL.fullmatch(url)) and without_secrets(url) != url:
        pieces += [(parts["user"] or "").rpartition(":")[2], *re.split("&[^=&]*=|^[^=&]*=", parts["query"] or "")]
    for secret in (form for piece in pieces for form in (piece, unquote(piece)) if len(form) >= _SHORTEST_SECRET):
        message = message.replace(secret, "***")
    return message


class _LogGuard:
    """The loggers belong to the host program, so they are changed only while a request of ours is under way."""

    def __init__(self) -> None:
        self._lock, self._requests, self._undo = threading.RLock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            self._requests += 1
            if self._requests == 1:
                self._change_loggers()
        try:
            yield
        finally:
            with self._lock:
                self._requests -= 1
                if not self._requests:
                    self._undo.close()

    def _change_loggers(self) -> None:
        for logger in map(logging.getLogger, _SCRUBBED_LOGGERS):
            logger.addFilter(_scrub_record)
            self._undo.callback(logger.removeFilter, _scrub_record)
        for logger in map(logging.getLogger, _QUIETED_LOGGERS):
            if not logger.level and logger.isEnabledFor(logging.DEBUG):
                logger.setLevel(logging.INFO)
                self._undo.callback(logger.setLevel, logging.NOTSET)


guarded_logs = _LogGuard()


def _scrub_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = re.sub(r"\?[^\s'\"]+", "", scrub(record.getMessage())), ()
    return True


def _is_harmless_user(scheme: str, user: str) -> bool:
    is_container = scheme.lower() in ("abfs://", "abfss://", "az://") and ":" not in user
    return is_container or bool(_REFERENCE.fullmatch(user.split(":", 1)[-1]))


def _is_harmless_query(url: re.Match[str]) -> bool:
    if not url["scheme"].lower().startswith("http") and "=" not in url["query"]:
        return True  # the ? of a glob
    return all(
        pair.partition("=")[0].lower() in _HARMLESS or _REFERENCE.fullmatch(pair.split("=", 1)[-1])
        for pair in url["query"].split("&")
    )
