"""Request bodies: bounded before and after decompression."""

import asyncio
import sys
import zlib
from collections.abc import Callable
from typing import Any

from starlette.requests import Request

from sayso.api import multipart
from sayso.errors import BodyTooLargeError, UnknownEncodingError
from sayso.strict_json import invalid, parse

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BODY = 32 * 2**20
# Both formats allow several frames in a row; each costs a copy of the rest of the body.
_MAX_FRAMES = 64
# Up to this size, a thread would cost more than the work.
_SMALL = 64 * 2**10


def _gzip() -> Any:
    return zlib.decompressobj(zlib.MAX_WBITS | 16)


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {"gzip": _gzip, "x-gzip": _gzip, "zstd": zstd.ZstdDecompressor}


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
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_BODY:
        raise _too_large("")
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY:
            raise _too_large("")
    content_type = request.headers.get("content-type", "")
    if content_type.lower().startswith("multipart/"):
        return await asyncio.to_thread(lambda: _parse_parts(decompress(body, encoding), content_type))
    if encoding == "identity" and len(body) <= _SMALL:
        return parse(body), {}
    return await asyncio.to_thread(lambda: parse(decompress(body, encoding))), {}


def _parse_parts(body: bytes | bytearray, content_type: str) -> tuple[Any, dict[str, bytearray]]:
    try:
        parts = multipart.split(body, content_type)
    except ValueError as error:
        raise invalid("multipart_invalid", f"The multipart body cannot be read: {error}") from None
    if "request" not in parts:
        raise invalid("multipart_invalid", "A multipart body needs a part named request, which holds the JSON")
    return parse(parts.pop("request")), parts


def _too_large(when: str) -> BodyTooLargeError:
    return BodyTooLargeError(f"The body is over the limit of {MAX_BODY // 2**20} MiB{when}.")


def decompress(body: bytes | bytearray, encoding: str) -> bytes | bytearray:
    if encoding == "identity":
        return body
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
