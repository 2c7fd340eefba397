"""A stand-in Hugging Face Hub on loopback that records what it is asked."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


@contextmanager
def stand_in_hub():
    """Serves the folders that are put into its `repos`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.asked.append(f"{self.command} {self.path}")
            repo, _, rest = self.path[1:].partition("/resolve/")
            file = server.repos[repo] / rest.partition("/")[2] if repo in server.repos else None
            found = file and file.is_file()
            data = file.read_bytes() if found else b""
            if folder := server.repos.get(self.path.removeprefix("/api/models/").partition("/tree/")[0]):
                paths = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
                found = data = json.dumps([{"type": "file", "path": p, "size": 1, "oid": "0"} for p in paths]).encode()
            self.send_response(200 if found else 404)
            if not found and not rest.endswith(".jinja"):  # that one is missed as a mirror misses it, with no code
                self.send_header(
                    "X-Error-Code", "EntryNotFound" if file else "GatedRepo" if "gated" in repo else "RepoNotFound"
                )
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha1(data).hexdigest()}"')
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data)

        do_GET = do_CONNECT = do_HEAD

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.asked, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def using(hub, cache):
    """The environment of a node that has this Hub and this cache."""
    return {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0", "HF_TOKEN": "none"}
