"""A multipart body, which is how the SDKs send images."""

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

MAX_PARTS = 256


def split(body: bytes | bytearray, content_type: str) -> dict[str, bytearray]:
    """Returns the parts by name. A `ValueError` says what is wrong with the body."""
    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if not boundary:
        raise ValueError("its content type names no boundary")
    parts: dict[str, bytearray] = {}
    headers: dict[bytes, bytes] = {}
    field, value, part, is_whole = bytearray(), bytearray(), bytearray(), False

    def end_header() -> None:
        headers[bytes(field).lower()] = bytes(value)
        field.clear()
        value.clear()

    def begin_data() -> None:
        nonlocal part
        name = parse_options_header(headers.get(b"content-disposition"))[1].get(b"name", b"").decode(errors="replace")
        if not name or name in parts:
            raise ValueError("each part needs a name of its own")
        if len(parts) == MAX_PARTS:
            raise ValueError(f"it has over {MAX_PARTS} parts")
        part = parts[name] = bytearray()
        headers.clear()

    def end() -> None:
        nonlocal is_whole
        is_whole = True

    try:
        MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, stop: field.extend(data[start:stop]),
                "on_header_value": lambda data, start, stop: value.extend(data[start:stop]),
                "on_header_end": end_header,
                "on_headers_finished": begin_data,
                "on_part_data": lambda data, start, stop: part.extend(data[start:stop]),
                "on_end": end,
            },
        ).write(bytes(body))
    except FormParserError:
        raise ValueError("its boundaries or its parts' headers are broken") from None
    if not is_whole:
        raise ValueError("it is cut short")
    return parts
