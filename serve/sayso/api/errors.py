"""The one table from errors to HTTP statuses."""

import json

from pydantic import BaseModel
from starlette.responses import Response

from sayso import errors

STATUSES: dict[type[errors.SaysoError], tuple[int, str]] = {
    errors.TooLongError: (400, "max_tokens_exceeded"),
    errors.UnsupportedRequestError: (400, "api_usage_error"),
    errors.BodyTooLargeError: (413, "request_too_large"),
    errors.UnknownEncodingError: (415, "unsupported_encoding"),
    errors.EngineError: (502, "engine_error"),
    errors.UnavailableError: (503, "unavailable_error"),
    errors.OverloadedError: (529, "overloaded_error"),
}
_RETRY_AFTER = {"retry-after": "1"}


class ErrorDetail(BaseModel):
    error_type: str
    message: str


class ErrorBody(BaseModel):
    detail: ErrorDetail


class SchemaProblem(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class SchemaErrorBody(BaseModel):
    detail: list[SchemaProblem]


def error_response(error: Exception) -> Response:
    if isinstance(error, errors.InvalidRequestError):
        return _respond(422, [{**problem, "loc": ["body", *problem["loc"]]} for problem in error.problems])
    for kind, (status, error_type) in STATUSES.items():
        if isinstance(error, kind):
            return refusal(status, error_type, str(error))
    return refusal(500, "internal_error", "The server failed; its log has the cause.")


def refusal(status: int, error_type: str, message: str) -> Response:
    return _respond(status, {"error_type": error_type, "message": message})


def _respond(status: int, detail: object) -> Response:
    # As ASCII, since a name that is quoted may not be valid Unicode.
    body = json.dumps({"detail": detail})
    return Response(body, status, _RETRY_AFTER if status in (503, 529) else None, "application/json")
