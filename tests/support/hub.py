"""A Hugging Face hub on loopback, which speaks as much of its protocol as the libraries use."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import httpx2
import huggingface_hub
import pytest

_API = re.compile(r"/api/(?:models|datasets)/(?P<name>[^/]+/[^/]+)(?:/(?P<verb>[\w-]+)/(?P<rev>[^/]+)/?(?P<path>.*))?")
_FILE = re.compile(r"(?:/datasets)?/(?P<name>[^/]+/[^/]+)/(?P<verb>resolve)/(?P<rev>[^/]+)/(?P<path>.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.requests = {}, []
        self.refuse = lambda path: None
        """Gives a status and headers to answer a request with, or None to serve it."""

    def push(self, name, files, branch="main"):
        """`files` is a folder, or maps names to contents. Returns the commit."""
        if isinstance(files, Path):
            files = {file.name: file.read_bytes() for file in files.iterdir()}
        files = {path: each if isinstance(each, bytes) else each.encode() for path, each in files.items()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.revisions[name, branch] = self.revisions[name, commit] = commit, files
        return commit

    def downloads(self, file):
        return sum(method == "GET" and "/resolve/" in path and path.endswith(file) for method, path in self.requests)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append((self.command, url.path))
        if refusal := hub.refuse(url.path):
            return self.answer(b"", *refusal)
        asked = _API.fullmatch(url.path) or _FILE.fullmatch(url.path)
        if not asked or (asked["name"], "main") not in hub.revisions:
            return self.answer(b"", 404, {"X-Error-Code": "RepoNotFound"})
        if not (found := hub.revisions.get((asked["name"], unquote(asked["rev"] or "main")))):
            return self.answer(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        (commit, files), path = found, unquote(asked["path"] or "")
        folders = {str(folder) for file in files for folder in Path(file).parents[:-1]}
        entries = {folder: {"type": "directory", "path": folder, "oid": commit} for folder in folders}
        for file, content in files.items():
            entries[file] = {
                "type": "file",
                "path": file,
                "oid": hashlib.sha1(content).hexdigest(),
                "size": len(content),
            }

        if path and path not in entries:
            return self.answer(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if asked["verb"] == "resolve":
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
            headers = {"X-Repo-Commit": commit, "ETag": entries[path]["oid"]}
            part = files[path][int(first) : int(last) + 1 if last else None]
            return self.answer(part, 206 if "Range" in self.headers else 200, headers)
        if asked["verb"] == "tree":
            is_deep = "recursive=true" in url.query.lower()
            within = {name: Path(name).parents if is_deep else [Path(name).parent] for name in entries}
            value = [entry for name, entry in entries.items() if Path(path) in within[name]]
        elif asked["verb"] == "paths-info":
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            value = [entries[name] for name in form["paths"] if name in entries]
        else:
            value = {"id": asked["name"], "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        return self.answer(json.dumps(value).encode(), 200, {})

    do_HEAD = do_POST = do_GET

    def answer(self, body, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


class _ToLoopback(httpx2.HTTPTransport):
    """The libraries copy HF_ENDPOINT to many places as they are imported, which in tests is too early to set it."""

    def handle_request(self, request):
        url = request.url.copy_with(scheme="http", host="127.0.0.1", port=int(os.environ["TEST_HUB_PORT"]))
        return super().handle_request(
            httpx2.Request(request.method, url, headers=request.headers, stream=request.stream)
        )


def connect(set_attribute=setattr):
    """Makes this process use the test's hub, with its caches in the current folder."""
    import datasets

    set_attribute(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub-cache").absolute()))
    set_attribute(datasets.config, "HF_DATASETS_CACHE", Path("datasets-cache").absolute())
    set_attribute(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    set_attribute(datasets.config, "STREAMING_READ_MAX_RETRIES", 1)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=_ToLoopback(verify=False)))
    huggingface_hub.HfFileSystem.clear_instance_cache()


@pytest.fixture
def hub(monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("TEST_HUB_PORT", str(server.server_port))
        connect(monkeypatch.setattr)
        yield server
        huggingface_hub.set_client_factory(huggingface_hub.utils._http.default_client_factory)
        server.shutdown()
