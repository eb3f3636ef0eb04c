"""The page at `/`. Its style and script are inlined, so it is one file that loads nothing else."""

import base64
import hashlib
from importlib.resources import files

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

# The scripts share one scope, and the last one starts the page.
_SCRIPTS = ("form.js", "work.js", "request.js", "saved.js", "problems.js", "answers.js", "presses.js", "page.js")


def routes() -> APIRouter:
    names = ("page.html", "page.css", *_SCRIPTS)
    page, style, *scripts = (files(__name__).joinpath(name).read_text("utf-8") for name in names)
    script = "\n".join(scripts)
    page = page.replace("<style></style>", f"<style>{style}</style>")
    page = page.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    router = APIRouter()

    @router.get("/", include_in_schema=False)
    async def playground() -> HTMLResponse:
        return HTMLResponse(page, headers={"content-security-policy": policy})

    return router


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
