"""Checks that another library's private part is still as one of our patches expects it."""

import importlib.metadata
import inspect
import re
from typing import Any

from sayso.errors import ResourceError


def require_names(owner: Any, *names: str) -> None:
    """Raises unless the function or class `owner` defines or uses each name. Patching an unused one changes nothing."""
    functions = [each for _, each in inspect.getmembers(owner, inspect.isfunction)] or [inspect.unwrap(owner)]
    found = {name for each in functions for name in (each.__name__, *each.__code__.co_names)}
    if missing := [name for name in names if name not in found]:
        raise _changed(owner.__module__.partition(".")[0], f"{owner.__name__} no longer has {', '.join(missing)}")


def substitute(package: str, text: str, pattern: str, replacement: str) -> str:
    """Is `re.sub` on a text of `package`, and raises if the pattern matches nothing."""
    text, count = re.subn(pattern, replacement, text)
    if not count:
        raise _changed(package, f"its template no longer has `{pattern}`")
    return text


def _changed(package: str, change: str) -> ResourceError:
    return ResourceError(
        f"Sayso cannot patch {package} {importlib.metadata.version(package)}, because {change}. "
        f"Install Sayso again, to get a version of {package} that it allows."
    )
