"""The docstrings of an Enum and of its members."""

import ast
import enum
import inspect
import itertools
import linecache
import logging
from functools import lru_cache

_log = logging.getLogger(__name__)


def own_docstring(owner: object) -> str | None:
    """Ignores an inherited docstring, which would describe Enum or str."""
    return inspect.cleandoc(vars(owner).get("__doc__") or "") or None


def member_docstring(member: enum.Enum) -> str | None:
    """Returns the `__doc__` that the member was given, or else the string that stands under it in the source."""
    return own_docstring(member) or _strings_under_members(type(member)).get(member.name)


@lru_cache(256)
def _strings_under_members(kind: type[enum.Enum]) -> dict[str, str]:
    """Python discards these strings, so only the source has them."""
    try:
        source = inspect.getsource(kind)
    except (OSError, TypeError):
        # Where the module has a source, the Enum was made by a call, and has no docstrings to lose.
        if not linecache.getlines(getattr(inspect.getmodule(kind), "__file__", "")):
            _log.warning(
                "The source of %s cannot be read, so any docstrings under its members are left out of the question. "
                "To have them read, define it in a .py file.",
                kind.__name__,
            )
        return {}
    # Removing the indentation of a nested class would fail on a string that has lines further left.
    tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    body = next(node.body for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    found = {}
    for pair in itertools.pairwise(body):
        match pair:
            case (
                ast.Assign(targets=[ast.Name(name), *_]) | ast.AnnAssign(target=ast.Name(name)),
                ast.Expr(ast.Constant(str(text))),
            ):
                found[name] = inspect.cleandoc(text)
    return found
