"""Serves the files of playground/, and says where those of the API's page are."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Response

_FOLDER = Path(__file__).parent / "playground"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_ASSETS = {f"/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in (".css", ".js")}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; media-src blob:; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}

PLAYGROUND_PATHS = frozenset({"/", *_ASSETS})
API_PAGE_ASSETS = "/swagger-ui"


def add_playground(app: FastAPI, for_sound: bool) -> None:
    page = _FOLDER / ("sound.html" if for_sound else "index.html")
    for path, file in {"/": page, **_ASSETS}.items():
        app.add_api_route(path, _static(file), include_in_schema=False)


def _static(file: Path) -> Callable[[], Awaitable[Response]]:
    content = file.read_bytes()

    async def page() -> Response:
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

    return page
