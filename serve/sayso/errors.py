"""The error hierarchy. No message quotes a state, so any of them may be logged."""

from collections.abc import Sequence
from typing import Self, TypedDict

NO_LEARNED_FIT = "has no learned fit"


class SaysoError(Exception):
    """The base of every error that Sayso raises on purpose."""


class SettingsError(SaysoError):
    """A setting is unknown, missing or out of range."""


class CheckpointError(SaysoError):
    """A checkpoint is missing, damaged or in a format that cannot be run exactly."""


class DataError(SaysoError):
    """A user's file cannot be read or written, or does not hold what it should."""


class ModelChangedError(DataError):
    """A job's model, fits or route changed while it ran, so it cannot simply resume."""


class ResourceError(SaysoError):
    """The machine lacks something: a GPU, memory, a free port or a package."""


class EngineError(SaysoError):
    """The engine failed, or gave a reply that cannot be trusted."""


class BadReplyError(EngineError):
    """The engine answered, and broke the rules for a reply."""


class EngineCrashError(EngineError):
    """The engine's process died while it computed this request, which may or may not be the cause."""


class UnanswerableError(EngineError):
    """The engine fails on this request and answers others, so no replica is to blame."""


class RequestError(SaysoError):
    """The caller can mend this; sending the same request again will not help."""

    # The model has no fit for a question's name or wording. Another model or replica may have one.
    lacks_fit = False


class Problem(TypedDict):
    loc: list[str | int]
    msg: str
    type: str


class InvalidRequestError(RequestError):
    """The request breaks the schema. `problems` says where and how."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        return "; ".join(f"{'.'.join(map(str, p['loc'])) or 'request'}: {p['msg']}" for p in self.problems)


class UnsupportedRequestError(RequestError):
    """The request is well formed, but asks for what this model cannot do."""


class TooLongError(RequestError):
    """A prompt does not fit the model's context."""


class AuthenticationError(RequestError):
    """An HTTP request has no key, or a wrong one."""


class ForbiddenError(RequestError):
    """A key has asked a model that it may not ask."""


class RateLimitError(SaysoError):
    """A key has sent more than it may."""

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class SlowBodyError(RequestError):
    """An HTTP body took too long to arrive."""


class BodyTooLargeError(RequestError):
    """An HTTP body is over the size limit."""


class UnknownEncodingError(RequestError):
    """An HTTP body is compressed in a way that the server does not read."""


class OverloadedError(SaysoError):
    """There is no room for a request, or it was not answered by its deadline."""


class DeadlineError(OverloadedError):
    """A deadline has passed: the caller's own, or a server's."""

    @classmethod
    def after(cls, seconds: float | None) -> Self:
        return cls(f"There was no answer within deadline_seconds, {seconds:g}. Try again, or ask less at once.")


class UnavailableError(SaysoError):
    """No replica is ready."""


class UnreachableError(SaysoError):
    """A server does not take a connection."""


# The HTTP status and the `error_type` under which each error travels from a server to a client.
STATUSES: dict[type[SaysoError], tuple[int, str]] = {
    TooLongError: (400, "max_tokens_exceeded"),
    UnsupportedRequestError: (400, "api_usage_error"),
    AuthenticationError: (401, "authentication_error"),
    ForbiddenError: (403, "permission_error"),
    SlowBodyError: (408, "request_timeout"),
    BodyTooLargeError: (413, "request_too_large"),
    UnknownEncodingError: (415, "unsupported_encoding"),
    RateLimitError: (429, "rate_limit_error"),
    EngineError: (502, "engine_error"),
    UnavailableError: (503, "unavailable_error"),
    OverloadedError: (529, "overloaded_error"),
}


def one_line(error: BaseException) -> str:
    """Returns another library's error as one line, to quote in one of ours."""
    return " ".join(str(error).split()) or type(error).__name__
