"""The chat page. It is served as one document, since only `/` is open without the API key."""

import base64
import functools
import hashlib
import re
from importlib.resources import files

from fastapi import Response
from fastapi.responses import HTMLResponse

_REFERENCES = {
    "style": r'<link rel="stylesheet" href="([\w.]+)">',
    "script": r'<script src="([\w.]+)"></script>',
}
_POLICY = (
    "default-src 'none'",
    "connect-src 'self'",
    "img-src data:",  # attached images, and the empty icon that spares asking for /favicon.ico
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # The browser then refuses to parse a string as HTML.
)


def page_response() -> Response:
    document, policy = _assemble()
    headers = {
        "Content-Security-Policy": policy,
        "Cache-Control": "no-cache",
        "X-Content-Type-Options": "nosniff",
    }
    return HTMLResponse(document, headers=headers)


@functools.cache
def _assemble() -> tuple[str, str]:
    """Puts each file that index.html refers to in place of the reference, and allows its hash."""
    folder, policy = files(__name__), list(_POLICY)
    document = (folder / "index.html").read_text("utf-8")
    for tag, pattern in _REFERENCES.items():
        hashes = []
        for reference in re.finditer(pattern, document):
            text = (folder / reference[1]).read_text("utf-8")
            document = document.replace(reference[0], f"<{tag}>{text}</{tag}>")
            digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
            hashes.append(f"'sha256-{digest}'")
        policy.append(f"{tag}-src {' '.join(hashes)}")
    return document, "; ".join(policy)
