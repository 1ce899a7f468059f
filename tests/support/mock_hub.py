"""A Hugging Face hub on loopback, with one repository. It redirects large files to a second server."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPOSITORY = "org/repo"
PAGE = 3


class Request(NamedTuple):
    server: str
    path: str
    authorization: str | None
    range: str | None


def is_large(name):
    return name.endswith((".gguf", ".safetensors"))


def checksum(name, data):
    return (hashlib.sha256(data) if is_large(name) else hashlib.sha1(b"blob %d\0" % len(data) + data)).hexdigest()


class MockHub:
    def __init__(self):
        self.files = {}
        self.commit = "c" * 40
        self.requests = []
        self.token = None  # if set, the hub wants it
        self.edit_entry = lambda entry: entry
        self.faults = []  # each answers one request for a large file, given the handler and the file
        self.servers = {name: self.serve(name) for name in ("hub", "storage")}

    def serve(self, name):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.role = self, name
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        return server

    def url(self, name="hub"):
        return f"http://127.0.0.1:{self.servers[name].server_port}"

    def close(self):
        for server in self.servers.values():
            server.shutdown()
            server.server_close()

    def downloads(self):
        return [request for request in self.requests if request.server == "storage"]

    def entry(self, name):
        facts = {"oid": checksum(name, self.files[name]), "size": len(self.files[name])}
        large = {"oid": "0" * 40, "lfs": facts | {"pointerSize": 130}} if is_large(name) else {}
        return self.edit_entry({"type": "file", "path": name} | facts | large)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=None, cut_at=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut_at])

    def send_file(self, data, headers=None, cut_at=None):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        part = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        self.answer(206 if start else 200, data[start:], (headers or {}) | part, cut_at)

    def send_tree(self, hub, address):
        start = int(parse_qs(address.query).get("cursor", [0])[0])
        link = f'<{hub.url()}{address.path}?cursor={start + PAGE}>; rel="next"'
        page = [hub.entry(name) for name in list(hub.files)[start : start + PAGE]]
        self.answer(200, json.dumps(page).encode(), {"Link": link} if start + PAGE < len(hub.files) else {})

    def send_resolved(self, hub, name):
        data = hub.files[name]
        facts = {"X-Repo-Commit": hub.commit, "ETag": f'"{checksum(name, data)}"', "X-Linked-Size": len(data)}
        if is_large(name):
            self.answer(302, b"Found", facts | {"Location": f"{hub.url('storage')}/{quote(name)}"})
        else:
            self.send_file(data, facts)

    def do_GET(self):
        hub, address = self.server.hub, urlsplit(self.path)
        path = unquote(address.path)
        hub.requests.append(Request(self.server.role, path, self.headers["Authorization"], self.headers["Range"]))
        if self.server.role == "storage":
            (hub.faults.pop(0) if hub.faults else Handler.send_file)(self, hub.files[path[1:]])
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.answer(401, b"Invalid username or password.")
        elif "/org/renamed/" in path:
            self.answer(307, headers={"Location": self.path.replace("org/renamed", REPOSITORY)})
        elif path == f"/api/models/{REPOSITORY}/revision/main":
            self.answer(200, json.dumps({"id": REPOSITORY, "sha": hub.commit}).encode())
        elif path.startswith(f"/api/models/{REPOSITORY}/tree/"):
            self.send_tree(hub, address)
        elif path.startswith(f"/{REPOSITORY}/resolve/") and path.split("/", 5)[5] in hub.files:
            self.send_resolved(hub, path.split("/", 5)[5])
        else:
            self.answer(404, b"Entry not found")

    do_HEAD = do_GET
