"""Image files for tests, and a web server that has them."""

import base64
import contextlib
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from PIL import Image


def saved(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def plain(colour, size=(8, 8)):
    return saved(Image.new("RGB", size, colour))


def in_base64(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{in_base64(data)}"


def part(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


RED = plain("red")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        name, _, argument = self.path[1:].partition("?")
        with contextlib.suppress(OSError):
            if name == "red":
                self._reply(200, RED)
            elif name == "to":
                self._reply(302, Location=unquote(argument) or self.path)
            elif name == "declared":
                self._reply(200, **{"Content-Length": 1 << 30})
            elif name == "endless":
                self._reply(200)
                while True:
                    self.wfile.write(bytes(1 << 20))
            elif name == "trickle":
                self.wfile.write(b"HTTP/1.0 200 OK\r\nX-Slow: ")
                while not self.server.released.wait(0.05):
                    self.wfile.write(b"a")
            elif name != "hang-up":
                self._reply(404)

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def image_host():
    """It is both 127.0.0.1 and localhost, so a test can allow one name and not the other."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.asked, server.released = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()
