"""Request bodies: bounded before and after decompression."""

import asyncio
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any

from starlette.requests import Request

from sayso.api import multipart
from sayso.api.observe import exchange
from sayso.errors import BodyTooLargeError, OverloadedError, SlowBodyError, UnknownEncodingError
from sayso.questions import QueryT, validate
from sayso.strict_json import invalid, parse

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BODY = 32 * 2**20
# More than the most tokens of a request can hold as options. Each costs memory and time, however short it is.
MAX_VALUES = 2**18
_VALUE_BYTES = 256
BODY_SECONDS = 60
# Of all the requests that one gateway holds.
MAX_HELD = 512 * 2**20
# Both formats allow several frames in a row; each costs a copy of the rest of the body.
_MAX_FRAMES = 64
# Up to this size, a thread would cost more than the work.
_SMALL = 64 * 2**10


def _gzip() -> Any:
    return zlib.decompressobj(zlib.MAX_WBITS | 16)


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {"gzip": _gzip, "x-gzip": _gzip, "zstd": zstd.ZstdDecompressor}


class Bodies:
    """The bytes that one gateway's requests hold."""

    def __init__(self) -> None:
        self.held = 0

    def hold(self, request: Request, count: int) -> None:
        """Until the request is answered. Large bodies leave an eighth of the room to small ones."""
        if self.held + count > MAX_HELD * (1 if count <= _SMALL else 7 / 8):
            raise OverloadedError("The server holds too many large requests. Try again shortly.")
        self.held += count
        exchange(request.scope).holdings.callback(self._release, count)

    def _release(self, count: int) -> None:
        self.held -= count


async def read_json(request: Request) -> Any:
    body, parts = await read_body(request)
    if parts:
        raise invalid("multipart_invalid", "This route takes images in its JSON, not as parts of a multipart body")
    return body


async def read_body(request: Request) -> tuple[Any, dict[str, bytearray]]:
    """The JSON, and a multipart body's other parts. Any other content type is JSON: curl's default is a form."""
    encoding = request.headers.get("content-encoding", "").strip().lower() or "identity"
    if encoding != "identity" and encoding not in _DECOMPRESSORS:
        raise UnknownEncodingError("The content encoding is unknown. Send gzip, zstd or none.")
    bodies: Bodies = request.app.state.bodies
    body = await _receive(request, bodies)
    if len(body) > _SMALL:
        exchange(request.scope).since = time.monotonic()
    if encoding != "identity":
        body = await asyncio.to_thread(decompress, body, encoding)
        bodies.hold(request, len(body))
    content_type, parts = request.headers.get("content-type", ""), {}
    if content_type.lower().startswith("multipart/"):
        parts = await asyncio.to_thread(_split, body, content_type)
        body = parts.pop("request")
    request.state.is_large = len(body) > _SMALL
    if not request.state.is_large:
        return parse(body), parts
    if (values := sum(map(body.count, (b",", b"[", b"{")))) > MAX_VALUES:
        raise BodyTooLargeError(f"The body has over {MAX_VALUES:,} commas and opening brackets.")
    bodies.hold(request, values * _VALUE_BYTES)
    return await asyncio.to_thread(parse, body), parts


async def validated(request: Request, schema: type[QueryT], body: Any) -> QueryT:
    """A large body is checked off the event loop, where it would hold up every other request."""
    return await asyncio.to_thread(validate, schema, body) if request.state.is_large else validate(schema, body)


async def _receive(request: Request, bodies: Bodies) -> bytearray:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and (len(declared) > 20 or int(declared) > MAX_BODY):
        raise _too_large("")
    body, held = bytearray(), 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY:
                    raise _too_large("")
                if len(body) > held:
                    # Ahead of need, so that a body sent byte by byte is few entries.
                    bodies.hold(request, more := max(len(body) - held, held // 4))
                    held += more
    except TimeoutError:
        raise SlowBodyError(f"The body did not arrive within {BODY_SECONDS} s.") from None
    return body


def _split(body: bytes | bytearray, content_type: str) -> dict[str, bytearray]:
    try:
        parts = multipart.split(body, content_type)
    except ValueError as error:
        raise invalid("multipart_invalid", f"The multipart body cannot be read: {error}") from None
    if "request" not in parts:
        raise invalid("multipart_invalid", "A multipart body needs a part named request, which holds the JSON")
    return parts


def _too_large(when: str) -> BodyTooLargeError:
    return BodyTooLargeError(f"The body is over the limit of {MAX_BODY // 2**20} MiB{when}.")


def decompress(body: bytes | bytearray, encoding: str) -> bytearray:
    plain = bytearray()
    for _ in range(_MAX_FRAMES):
        decompressor = _DECOMPRESSORS[encoding]()
        try:
            plain += decompressor.decompress(body, MAX_BODY + 1 - len(plain))
        except (zlib.error, zstd.ZstdError):
            raise invalid("encoding_invalid", f"The body is not valid {encoding}") from None
        if len(plain) > MAX_BODY:
            raise _too_large(" once it is decompressed")
        if not decompressor.eof:
            raise invalid("encoding_invalid", f"The {encoding} body is cut short")
        if not (body := decompressor.unused_data):
            return plain
    raise invalid("encoding_invalid", f"A {encoding} body may have at most {_MAX_FRAMES} frames")
