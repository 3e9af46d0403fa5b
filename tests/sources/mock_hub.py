"""A stand-in for the Hugging Face Hub on 127.0.0.1, and a fixture that points its libraries there."""

import json
import re
from base64 import b64decode
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import pytest
from huggingface_hub import HfFileSystem, constants
from huggingface_hub.utils import _http

from tests.sources.web import Web, digest, serving


class Hub(Web):
    """The routes, fields and error codes that huggingface_hub's hf_api, file_download and utils/_http use.

    As on the Hub, Parquet files are answered with a redirect to a signed URL on another origin.
    """

    SIGNATURE = "signed-by-the-hub"

    def __init__(self, storage):
        super().__init__()
        self.storage = storage
        self.commits, self.branches, self.tokens, self.gated = {}, {}, {}, set()
        self.buckets, self.blobs, self.read_only, self.private = {}, {}, set(), set()

    def latest(self, repository):
        return self.commits[repository, self.branches[repository, "main"]]

    def push(self, repository, files, branch="main"):
        commit = digest(repr((repository, files, self.url)).encode())
        self.commits[repository, commit] = files
        self.branches[repository, branch] = commit
        return commit

    def answer(self, handler):
        if self.faults[handler.route]:
            return super().answer(handler)
        self.on_request(handler)
        if found := re.fullmatch(
            r"(?:/api)?/buckets/([^/]+/[^/]+)(?:/(tree|resolve|paths-info)/?(.*))?", handler.route
        ):
            return self.bucket(handler, *found.groups())
        if handler.command in ("POST", "PUT") and "/paths-info/" not in handler.route:
            return self.write(handler, handler.rfile.read(int(handler.headers["Content-Length"])))
        pattern = r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve|paths-info)/([^/]+)/?(.*))?"
        found = re.fullmatch(pattern, urlsplit(handler.path).path)
        if not found:
            return handler.reply(404)
        repository, action, revision, path = (unquote(part or "") for part in found.groups())
        token = self.tokens.get(repository)
        allowed = not token or handler.headers.get("Authorization") == f"Bearer {token}"
        if (repository, "main") not in self.branches or not (allowed or repository in self.gated):
            return handler.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if not allowed and action == "resolve":
            return handler.reply(401, headers={"X-Error-Code": "GatedRepo"})
        commit = self.branches.get((repository, revision or "main"), revision)
        if (files := self.commits.get((repository, commit))) is None:
            return handler.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "resolve":
            return self.resolve(handler, commit, path, files.get(path))
        body = {"id": repository, "sha": commit}
        if action == "paths-info":
            asked = parse_qs(handler.rfile.read(int(handler.headers["Content-Length"])).decode())["paths"]
            body = [entry for entry in entries(files) if entry["path"] in asked]
        elif action == "tree":
            prefix, deep = f"{path}/".lstrip("/"), "recursive=true" in handler.query.lower()
            body = [entry for entry in entries(files) if entry["path"].startswith(prefix)]
            body = [entry for entry in body if deep or "/" not in entry["path"].removeprefix(prefix)]
            if path and not body:
                return handler.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        handler.reply(200, json.dumps(body).encode())

    def write(self, handler, body):
        def reply(answer):
            handler.reply(200, json.dumps(answer).encode())

        if handler.route == "/api/validate-yaml":
            return reply({})
        if handler.command == "PUT":
            self.blobs[handler.route.rpartition("/")[2]] = body
            return reply({})
        if handler.route == "/api/repos/create":
            asked = json.loads(body)
            repository = f"{asked['organization']}/{asked['name']}"
        else:
            repository = re.search(r"/datasets/([^/]+/[^/.]+)", handler.route)[1]
        if repository in self.read_only:
            return handler.reply(403, headers={"X-Error-Message": "You have read access only"})
        if handler.route == "/api/repos/create":
            if (repository, "main") not in self.branches:
                self.push(repository, {".gitattributes": b""})
                self.private.update([repository] * (asked.get("visibility") == "private"))
            return reply({"url": f"{self.url}/datasets/{repository}"})
        if "/preupload/" in handler.route:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith((".arrow", ".parquet")) else "regular" for path in paths}
            return reply(
                {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}
            )
        if handler.route.endswith("/batch"):
            blobs = json.loads(body)["objects"]
            for blob in blobs:
                if blob["oid"] not in self.blobs:
                    blob["actions"] = {"upload": {"href": f"{self.url}/blobs/{blob['oid']}"}}
            return reply({"objects": blobs})
        files = dict(self.latest(repository))
        for line in map(json.loads, body.splitlines()[1:]):
            change = line["value"]
            if line["key"] != "deletedFile":
                files[change["path"]] = self.blobs[change["oid"]] if "oid" in change else b64decode(change["content"])
            elif files.pop(change["path"], None) is None:
                return handler.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        commit = self.push(repository, files)
        reply({"commitOid": commit, "commitUrl": f"{self.url}/datasets/{repository}/commit/{commit}"})

    def bucket(self, handler, bucket, action, path):
        if (files := self.buckets.get(bucket)) is None:
            return handler.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if action == "resolve":
            return self.send_file(handler, files[path], {})
        listed = [entry | {"xetHash": entry["oid"]} for entry in entries(files)]
        body = {"id": bucket, "private": False, "createdAt": "2026-01-01T00:00:00.000Z", "size": 0, "totalFiles": 0}
        if action == "paths-info":
            asked = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))["paths"]
            body = [entry for entry in listed if entry["path"] in asked and entry["type"] == "file"]
        elif action == "tree":
            prefix, deep = f"{path}/".lstrip("/"), "recursive=true" in handler.query.lower()
            body = [entry for entry in listed if entry["path"].startswith(prefix)]
            body = [e for e in body if (e["type"] == "file" if deep else "/" not in e["path"].removeprefix(prefix))]
        handler.reply(200, json.dumps(body).encode())

    def resolve(self, handler, commit, path, content):
        headers = {"X-Repo-Commit": commit}
        if content is None:
            return handler.reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if not path.endswith(".parquet"):
            return self.send_file(handler, content, headers)
        self.storage.headers |= headers  # huggingface_hub 1 asks it too, since its host is the Hub's own here
        location = f"{self.storage.add(f'/{digest(content)}', content)}?Signature={self.SIGNATURE}"
        linked = {"X-Linked-Etag": f'"{digest(content)}"', "X-Linked-Size": len(content), "Location": location}
        handler.reply(302, headers=headers | linked)


def entries(files):
    folders = {path[: slash.start()] for path in files for slash in re.finditer("/", path)}
    return [{"type": "directory", "path": path, "oid": digest(path.encode())} for path in sorted(folders)] + [
        {"type": "file", "path": path, "size": len(content), "oid": digest(content)} for path, content in files.items()
    ]


@pytest.fixture
def hub(web, monkeypatch, tmp_path):
    with serving(Hub(storage=web)) as server:
        monkeypatch.chdir(tmp_path)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        for module, values in {
            constants: {
                "ENDPOINT": server.url,
                "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
                "HF_HUB_CACHE": str(tmp_path / "hub"),
                "HF_TOKEN_PATH": str(tmp_path / "token"),
                "HF_HUB_OFFLINE": False,
                "HF_HUB_DISABLE_XET": True,
            },
            datasets.config: {
                "HF_ENDPOINT": server.url,
                "HF_DATASETS_CACHE": tmp_path / "datasets",
                "HF_UPDATE_DOWNLOAD_COUNTS": False,
                "USE_PARQUET_EXPORT": False,
                "HF_HUB_OFFLINE": False,
            },
        }.items():
            for name, value in values.items():
                monkeypatch.setattr(module, name, value)
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda seconds: None))  # the client's own pauses
        HfFileSystem.clear_instance_cache()
        yield server
        HfFileSystem.clear_instance_cache()
