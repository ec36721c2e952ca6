"""The page's files. They hold no data, so they need no token."""

from __future__ import annotations

from pathlib import Path

from starlette.responses import PlainTextResponse, Response

_FOLDER = Path(__file__).with_name("page")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
INDEX = "index.html"


class PageFiles:
    """They are read once, so no name in a request ever reaches the file system."""

    def __init__(self) -> None:
        paths = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
        self._files = {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in paths}

    def response(self, name: str, status: int = 200) -> Response:
        if name not in self._files:
            return PlainTextResponse("the page has no such file\n", 404)
        headers = {"content-security-policy": _POLICY}
        return Response(self._files[name], status, headers, _TYPES[Path(name).suffix])
