"""A result as lines and tables, which a command prints and a notebook shows."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from html import escape

# A line of text, or a table whose first row has the headings.
Block = str | list[list[str]]
_NAMES_SHOWN = 30


def printable(text: str) -> str:
    """Writes control characters as escapes, so that nobody's text can steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f", and {len(distinct) - _NAMES_SHOWN:,} more" if len(distinct) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, distinct[:_NAMES_SHOWN])) + more


class Shown(ABC):
    """Base class of the results that show themselves."""

    warnings: list[str]

    @abstractmethod
    def blocks(self) -> Iterator[Block]: ...

    def __repr__(self) -> str:
        return "\n".join(map(_as_text, (*self.blocks(), *self.warnings)))

    def _repr_html_(self) -> str:
        # With these classes, a notebook does not take the text between two dollar signs for a formula.
        blocks = "".join(map(_as_html, (*self.blocks(), *self.warnings)))
        return f'<div class="tex2jax_ignore mathjax_ignore">{blocks}</div>'


def _as_text(block: Block) -> str:
    if isinstance(block, str):
        return printable(block)
    rows = [list(map(printable, row)) for row in block]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)


def _as_html(block: Block) -> str:
    if isinstance(block, str):
        return f"<p>{escape(printable(block))}</p>"
    rows = ("".join(f"<td>{escape(printable(cell))}</td>" for cell in row) for row in block)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
