"""A multipart body, which is how the SDKs send images."""

import logging

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header

MAX_PARTS = 256


def split(body: bytes | bytearray, content_type: str) -> dict[str, bytearray]:
    """Returns the parts by name. A `ValueError` says what is wrong with the body."""
    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if not boundary:
        raise ValueError("its content type names no boundary")
    parts: dict[str, bytearray] = {}
    ends: list[bool] = []

    def add(part: Field | File) -> None:
        if not (name := (part.field_name or b"").decode(errors="replace")) or name in parts:
            raise ValueError("each part needs a name of its own")
        if len(parts) == MAX_PARTS:
            raise ValueError(f"it has over {MAX_PARTS} parts")
        parts[name] = bytearray(part.file_object.getvalue() if isinstance(part, File) else part.value or b"")  # type: ignore[union-attr]

    # No part goes to the disk.
    config = {"MAX_MEMORY_FILE_SIZE": len(body)}
    try:
        parser = FormParser("multipart/form-data", add, add, lambda: ends.append(True), boundary, config=config)
        # It would log an unknown transfer encoding, which is the client's text.
        parser.logger = logging.Logger("multipart", logging.CRITICAL)
        parser.write(bytes(body))
    except FormParserError:
        raise ValueError("its boundaries or its parts' headers are broken") from None
    if not ends:
        raise ValueError("it is cut short")
    return parts
