"""As much of the Hugging Face Hub as a download needs, on loopback."""

import contextlib
import hashlib
import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

NAME, COMMIT, TOKEN = "owner/model", "c" * 40, "accepted"
_BYTES = {"BF16": 2, "F32": 4, "U8": 1, "F8_E4M3": 1}


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.sizes, self.downloaded = {}, {}, set()
        self.is_gated, self.serves_headers = False, True

    def publish(self, folder):
        self.files |= {path.name: path.read_bytes() for path in folder.iterdir()}

    def publish_header(self, tensors):
        """Weights of any size, from each tensor's type and shape. Only the header exists."""
        header, end = {}, 0
        for name, (dtype, *shape) in tensors.items():
            start, end = end, end + math.prod(shape) * _BYTES[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        self.files["model.safetensors"] = len(text).to_bytes(8, "little") + text
        self.sizes["model.safetensors"] = 8 + len(text) + end

    def describe(self, path):
        digest = hashlib.sha1(self.files[path]).hexdigest()
        size = self.sizes.get(path, len(self.files[path]))
        return {"type": "file", "path": path, "oid": digest, "size": size}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        token = self.headers.get("Authorization")
        if NAME not in path:
            return self._send(404 if token else 401, headers={"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            return self._send(200, json.dumps(list(map(hub.describe, hub.files))).encode())
        if path.startswith("/api/"):
            files = [{"rfilename": each} for each in hub.files]
            info = {"id": NAME, "sha": COMMIT, "siblings": files}
            return self._send(200, json.dumps(info).encode())
        if hub.is_gated and token != f"Bearer {TOKEN}":
            return self._send(403 if token else 401, headers={"X-Error-Code": "GatedRepo"})
        name = path.split("/", 5)[5]
        if part := self.headers.get("Range"):
            first, last = map(int, part.removeprefix("bytes=").split("-"))
            return self._send(206 if hub.serves_headers else 400, hub.files[name][first : last + 1])
        hub.downloaded.add(name)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hub.describe(name)["oid"]}
        return self._send(200, hub.files[name], headers)

    do_HEAD = do_GET

    def _send(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
