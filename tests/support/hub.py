"""A stand-in Hugging Face Hub on loopback that records what it is asked, and misbehaves on request."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34
_LARGE = (".safetensors", ".gguf", ".bin")


@cache
def _etag(file, version):
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256" if file.name.endswith(_LARGE) else "sha1").hexdigest()


class Hub(ThreadingHTTPServer):
    """Serves the folders in `repos`: at COMMIT, and under `repo@commit` at any other."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.repos, self.main = f"http://127.0.0.1:{self.server_port}", {}, COMMIT
        self.asked, self.tokens, self.sent_bytes = [], set(), 0
        self.honours_ranges, self.cdn = True, None  # another Hub, to which large files are redirected
        self.refusals = []  # a status for each of the next GETs of a large file
        self.wait = {"Retry-After": 1}
        self.redirects_head = True  # the real one does not, for a client that could use its Xet store
        self.spoil = lambda data: data  # each block of one
        self.stall_after, self.stalled, self.go_on = None, threading.Event(), threading.Event()
        self._lock = threading.Lock()

    def count(self, size):
        with self._lock:
            self.sent_bytes += size
        if self.stall_after is not None and self.sent_bytes > self.stall_after:
            self.stalled.set()
            self.go_on.wait()

    def handle_error(self, *_):
        pass


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        hub = self.server
        hub.asked.append(f"{self.command} {self.path}")
        hub.tokens.add(self.headers["Authorization"])
        if folder := hub.repos.get(self.path.removeprefix("/api/models/").partition("/tree/")[0]):
            paths = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
            return self.answer(
                200, body=json.dumps([{"type": "file", "path": p, "size": 1, "oid": "0"} for p in paths])
            )
        repo, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = revision if len(revision) == 40 else hub.main
        folder = hub.repos.get(repo if commit == COMMIT else f"{repo}@{commit}")
        if not (folder and (file := folder / name).is_file()):
            code = "EntryNotFound" if folder else "GatedRepo" if "gated" in repo else "RepoNotFound"
            # A template is missed as a mirror misses it, with no code.
            return self.answer(
                404, {"X-Repo-Commit": commit} | ({} if name.endswith(".jinja") else {"X-Error-Code": code})
            )
        size, is_large = file.stat().st_size, name.endswith(_LARGE)
        told = {"X-Repo-Commit": commit, "ETag": f'"{_etag(file, file.stat().st_mtime_ns)}"'}
        if is_large and hub.cdn and (self.command == "GET" or hub.redirects_head):
            return self.answer(
                302, told | {"Location": hub.cdn.url + self.path, "X-Linked-Etag": told["ETag"], "X-Linked-Size": size}
            )
        if is_large and self.command == "GET":
            with suppress(IndexError):
                return self.answer(hub.refusals.pop(0), hub.wait)
        first, end, asked = 0, size, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if is_range := asked and hub.honours_ranges:
            first, end = int(asked[1]), min(int(asked[2] or size) + 1, size)
            told["Content-Range"] = f"bytes {first}-{end - 1}/{size}"
        self.answer(206 if is_range else 200, told | {"Content-Length": end - first})
        with file.open("rb") as content:
            content.seek(first)
            while self.command == "GET" and (data := content.read(min(end - content.tell(), 2**16))):
                hub.count(len(data))
                self.wfile.write(hub.spoil(data) if is_large else data)
        return None

    do_HEAD = do_CONNECT = do_GET

    def answer(self, status, headers=(), body=""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode() * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.go_on.set()
            hub.shutdown()


def using(hub, cache):
    """The environment of a node that has this Hub and this cache."""
    return {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0", "HF_TOKEN": "none"}
