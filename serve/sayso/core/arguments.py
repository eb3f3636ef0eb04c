"""Names a tool's argument in a message, as the interface that is in use spells it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IN_COMMAND = ContextVar("in_command", default=False)
# Every other flag has its argument's name.
_FLAGS = {"questions": "--question", "ids": "--id", "folder": "-o"}


def argument(name: str, value: object = None) -> str:
    """`argument("header_line", 3)` is `header_line=3` in Python, and --header-line 3 in a command."""
    if not _IN_COMMAND.get():
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
    if value is False:
        return flag.replace("--", "--no-")
    return flag if value is None or value is True else f"{flag} {value}"


@contextmanager
def as_flags() -> Iterator[None]:
    """The `sayso` command runs inside this."""
    token = _IN_COMMAND.set(True)
    try:
        yield
    finally:
        _IN_COMMAND.reset(token)
