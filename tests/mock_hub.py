"""A hub on a local port that serves folders, notes what it sends, and refuses as huggingface.co does."""

import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # each one's folder
        self.sent = Counter()  # bytes of each file
        self.takes_ranges = True
        self.withheld = set()  # the files that it sends only ranges of
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def sent_of(self, suffix):
        return sum(size for name, size in self.sent.items() if name.endswith(suffix))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name, action, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/?(\w*)/?[^/]*/?(.*)", path).groups()
        if name == "org/gated":
            self._answer(403, b"", {"X-Error-Code": "GatedRepo"})
        elif not (folder := self.server.repositories.get(name)):
            self._answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif action == "resolve":
            self._send_file(folder / rest)
        elif action == "tree":
            files = [
                dict(type="file", path=file.name, size=file.stat().st_size, oid=_etag(file))
                for file in folder.iterdir()
            ]
            self._answer(200, json.dumps(files).encode())
        else:
            self._answer(200, json.dumps(dict(id=name, sha=COMMIT)).encode())

    do_HEAD = do_GET

    def _send_file(self, file):
        data = file.read_bytes()
        asked = self.server.takes_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not asked and file.name in self.server.withheld:
            return self._answer(403, b"")
        if asked:
            data = data[int(asked[1]) : int(asked[2]) + 1]
        if self.command == "GET":
            self.server.sent[file.name] += len(data)
        self._answer(206 if asked else 200, data, {"ETag": f'"{_etag(file)}"', "X-Repo-Commit": COMMIT})

    def _answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _etag(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()
