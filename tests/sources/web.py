"""A web server on 127.0.0.1 that counts what it sends and fails on request."""

import hashlib
import re
import socket
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest

from tokenmill.core.places import remote


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.route, self.query = unquote(url.path), url.query
        request = SimpleNamespace(path=self.route, query=url.query, headers=self.headers, time=time.monotonic())
        self.server.requests.append(request)
        with suppress(ConnectionError):
            self.server.answer(self)

    do_HEAD = do_POST = do_PUT = do_GET

    def reply(self, status, body=b"", headers=(), cut=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent[self.route] += len(body[:cut])
            self.wfile.write(body[:cut])

    def log_message(self, *arguments):
        pass


class Web(ThreadingHTTPServer):
    """`faults[path]` is used up one request at a time: a status with headers, a number of bytes to cut at, or None."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.headers, self.requests = {}, {}, []
        self.faults, self.sent = defaultdict(list), defaultdict(int)
        self.ranges = self.etags = True
        self.on_request = lambda handler: None

    def add(self, path, content):
        self.files[path] = content
        return self.url + path

    def answer(self, handler):
        self.on_request(handler)
        fault = self.faults[handler.route].pop(0) if self.faults[handler.route] else None
        if isinstance(fault, tuple):
            return handler.reply(fault[0], headers=fault[1])
        if handler.route not in self.files:
            return handler.reply(404)
        self.send_file(handler, self.files[handler.route], self.headers, cut=fault)

    def send_file(self, handler, content, headers, cut=None):
        headers = ({"ETag": f'"{digest(content)}"'} if self.etags else {}) | headers
        span = self.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", handler.headers.get("Range", ""))
        if not span:
            return handler.reply(200, content, headers, cut)
        start, end = int(span[1]), min(int(span[2] or len(content)) + 1, len(content))
        if start >= len(content):
            return handler.reply(416, headers={"Content-Range": f"bytes */{len(content)}"})
        handler.reply(
            206, content[start:end], headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(content)}"}, cut
        )


def digest(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def refusing_url():
    """An address of our own that accepts no connection."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture(autouse=True)
def local_only(monkeypatch):
    """Short pauses between attempts, and a failure for any test that looks up another host."""
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    resolve, others = socket.getaddrinfo, []

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            others.append(host)
            raise socket.gaierror("only 127.0.0.1 in tests")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not others


@pytest.fixture
def web():
    with serving(Web()) as server:
        yield server
