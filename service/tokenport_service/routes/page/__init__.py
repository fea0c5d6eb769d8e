"""The pages at `/` and `/docs`: static files that call the public API by relative URLs."""

from pathlib import Path

import fastapi_offline
from fastapi import APIRouter
from fastapi.responses import FileResponse

_PAGE_DIRECTORY = Path(__file__).parent
_SWAGGER_DIRECTORY = Path(fastapi_offline.__file__).with_name("static")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
router = APIRouter(include_in_schema=False)


def _add_file_route(path: str, file: Path) -> None:
    @router.get(path)
    async def get_file() -> FileResponse:
        return FileResponse(file, headers=_HEADERS)


for _path, _name in (("/", "index.html"), ("/docs", "docs.html"), ("/docs/docs.js", "docs.js")):
    _add_file_route(_path, _PAGE_DIRECTORY / _name)
for _name in ("page.css", "page.js", "requests.js", "rendering.js", "views.js"):
    _add_file_route(f"/{_name}", _PAGE_DIRECTORY / _name)
for _name in ("swagger-ui.css", "swagger-ui-bundle.js"):
    _add_file_route(f"/docs/{_name}", _SWAGGER_DIRECTORY / _name)
