"""Request bodies: bounded before and after decompression."""

import asyncio
import sys
import time
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from sayso.core.questions import QueryT, validate
from sayso.core.strict_json import invalid, parse
from sayso.errors import BodyTooLargeError, OverloadedError, SlowBodyError, UnknownEncodingError
from sayso.server.body import multipart
from sayso.server.observe import Exchange, exchange

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")

MAX_BODY = 32 * 2**20
# Each JSON value costs memory and time, however short it is. No request's tokens can hold this many options.
MAX_VALUES = 2**18
_VALUE_BYTES = 256
BODY_SECONDS = 60
# The memory for all the requests that one gateway holds. Large ones leave an eighth of it to small ones.
MAX_HELD = 512 * 2**20
_LARGE_SHARE = 7 / 8
# The memory that a byte of a body takes: it is received, parsed, and copied twice on its way to a replica.
_COPIES = 4
# One character beyond ASCII can make Python store a whole text at four bytes a character.
_WIDE_COPIES = 12
# Both formats allow several frames in a row; each costs a copy of the rest of the body.
_MAX_FRAMES = 64
# Up to this size, a thread would cost more than the work.
_SMALL = 64 * 2**10
_gzip = partial(zlib.decompressobj, zlib.MAX_WBITS | 16)
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {"gzip": _gzip, "x-gzip": _gzip, "zstd": zstd.ZstdDecompressor}


class Bodies:
    """Limits the memory that one gateway's request bodies hold."""

    def __init__(self) -> None:
        self.held = 0
        self._turn = asyncio.Lock()

    def hold(self, request: Request, count: int) -> None:
        """Raises the request's share to `count` bytes until it is answered, or refuses it."""
        this = exchange(request.scope)
        room = MAX_HELD if count <= _COPIES * _SMALL else int(_LARGE_SHARE * MAX_HELD)
        # Any body within the limits can be read by a gateway that holds no other large one.
        if (more := min(count, int(_LARGE_SHARE * room)) - this.held) <= 0:
            return
        if self.held + more > room:
            raise OverloadedError("The server holds too many large requests. Try again shortly.")
        if not this.held:
            this.holdings.callback(self._release, this)
        self.held, this.held = self.held + more, this.held + more

    def _release(self, this: Exchange) -> None:
        self.held -= this.held

    async def in_thread(self, work: Callable[..., T], *args: Any) -> T:
        """Works on one large body at a time, which bounds the copies that are made on the way."""
        async with self._turn:
            return await asyncio.to_thread(work, *args)


async def read_query(request: Request, schema: type[QueryT]) -> QueryT:
    body, parts = await read_body(request)
    if parts:
        raise invalid("multipart_invalid", "This route takes only JSON, and no other part of a multipart body")
    return await validated(request, schema, body)


async def read_body(request: Request) -> tuple[Any, dict[str, bytearray]]:
    """Returns the JSON and a multipart body's other parts. Any other type is read as JSON, since curl claims a form."""
    encoding = request.headers.get("content-encoding", "").strip().lower() or "identity"
    if encoding != "identity" and encoding not in _DECOMPRESSORS:
        raise UnknownEncodingError("The content encoding is unknown. Send gzip, zstd or none.")
    bodies: Bodies = request.app.state.bodies
    this, body = exchange(request.scope), await _receive(request, bodies)
    if len(body) > _SMALL:
        this.since = time.monotonic()
    if encoding != "identity":
        plain = decompress(body, encoding, _SMALL) if len(body) <= _SMALL else None
        if plain is None and (plain := await bodies.in_thread(decompress, body, encoding, MAX_BODY)) is None:
            raise _too_large(" once it is decompressed")
        body = plain
        bodies.hold(request, _COPIES * len(body))
    content_type, parts = request.headers.get("content-type", ""), {}
    if content_type.lower().startswith("multipart/"):
        parts = await bodies.in_thread(_split, body, content_type)
        body = parts.pop("request")
    this.is_large = len(body) > _SMALL
    if not this.is_large:
        return parse(body), parts
    if (values := sum(map(body.count, (b",", b"[", b"{")))) > MAX_VALUES:
        raise BodyTooLargeError(f"The body has over {MAX_VALUES:,} commas and opening brackets.")
    copies = _COPIES if body.isascii() and b"\\u" not in body else _WIDE_COPIES
    bodies.hold(request, copies * len(body) + _COPIES * sum(map(len, parts.values())) + _VALUE_BYTES * values)
    return await bodies.in_thread(parse, body), parts


async def validated(request: Request, schema: type[QueryT], body: Any) -> QueryT:
    key = exchange(request.scope).key
    return await off_loop_if_large(request, lambda: validate(schema, body, context=key.tenant if key else None))


async def off_loop_if_large(request: Request, check: Callable[..., T], *args: Any) -> T:
    """A large body is checked off the event loop, where it would hold up every other request."""
    bodies: Bodies = request.app.state.bodies
    return await bodies.in_thread(check, *args) if exchange(request.scope).is_large else check(*args)


async def _receive(request: Request, bodies: Bodies) -> bytearray:
    if (declared := request.headers.get("content-length", "")).isdecimal():
        if len(declared) > 20 or int(declared) > MAX_BODY:
            raise _too_large("")
        # The room is reserved before reading, or many bodies could each take a part of it and all fail.
        bodies.hold(request, _COPIES * int(declared))
    body, has_more = bytearray(), True
    try:
        async with asyncio.timeout(BODY_SECONDS):
            # `request.stream` is an async generator, which the event loop takes long to keep track of.
            while has_more:
                if (message := await request.receive())["type"] == "http.disconnect":
                    raise ClientDisconnect
                body += message.get("body", b"")
                has_more = message.get("more_body", False)
                if len(body) > MAX_BODY:
                    raise _too_large("")
                bodies.hold(request, _COPIES * len(body))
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


def decompress(body: bytes | bytearray, encoding: str, most: int) -> bytearray | None:
    """Returns None if there are more than `most` bytes."""
    plain = bytearray()
    for _ in range(_MAX_FRAMES):
        decompressor = _DECOMPRESSORS[encoding]()
        try:
            plain += decompressor.decompress(body, most + 1 - len(plain))
        except (zlib.error, zstd.ZstdError):
            raise invalid("encoding_invalid", f"The body is not valid {encoding}") from None
        if len(plain) > most:
            return None
        if not decompressor.eof:
            raise invalid("encoding_invalid", f"The {encoding} body is cut short")
        if not (body := decompressor.unused_data):
            return plain
    raise invalid("encoding_invalid", f"A {encoding} body may have at most {_MAX_FRAMES} frames")
