"""Parses JSON, and refuses duplicate keys, NaN and deep nesting."""

import json
from collections import Counter
from typing import Any

from sayso.core.questions import MAX_NESTING, TOO_DEEP, nesting
from sayso.errors import InvalidRequestError, Problem


def invalid(kind: str, message: str) -> InvalidRequestError:
    return InvalidRequestError([Problem(loc=[], msg=message, type=kind)])


def parse(body: bytes | bytearray, first_line: int = 1, wrapping: int = 0) -> Any:
    """`wrapping` is how many levels a file of Sayso's may put around what a user wrote."""
    try:
        value = _DECODER.decode(body.decode(json.detect_encoding(body), "surrogatepass"))
    except json.JSONDecodeError as error:
        where = f"line {error.lineno + first_line - 1}, column {error.colno}"
        raise invalid("json_invalid", f"Not valid JSON: {error.msg.removesuffix(' at')} at {where}") from None
    except UnicodeDecodeError:
        raise invalid("json_invalid", "Not valid JSON: the text is not UTF-8") from None
    except ValueError:
        raise invalid("json_invalid", "A number has too many digits") from None
    except RecursionError:
        raise invalid("too_deep", TOO_DEEP) from None
    most = MAX_NESTING + wrapping
    if body.count(b"[") + body.count(b"{") > most and nesting(value, most) > most:
        raise invalid("too_deep", TOO_DEEP)
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        # Keeping the last one, as most parsers do, would drop an option or a question.
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise duplicate(key)
    return value


def duplicate(key: str) -> InvalidRequestError:
    return invalid("duplicate_key", f"The key {key[:80]!r} appears twice in one object")


def _constant(name: str) -> Any:
    raise invalid("json_invalid", f"Not valid JSON: {name} is not a number")


# json.loads would build a new one for each call.
_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant)
