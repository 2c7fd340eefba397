"""The chat page: static files, shipped in the package."""

from pathlib import Path

import aiofiles
from aiohttp import web

_FOLDER = Path(__file__).parent / "web"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
FILES = {"/": _FOLDER / "index.html"} | {
    f"/web/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in _TYPES
}


async def serve_file(request: web.Request) -> web.Response:
    path = FILES[request.path]
    async with aiofiles.open(path, "rb") as file:
        return web.Response(body=await file.read(), content_type=_TYPES[path.suffix], charset="utf-8", headers=_HEADERS)
