"""The columns that `sayso pick` adds to its table, and that `sayso suite build` reads again."""

import json
from collections.abc import Sequence
from typing import Any, Literal, cast, get_args

from sayso.core import documents
from sayso.core.decision import Content
from sayso.data.tables import cells
from sayso.data.tables.header import fold
from sayso.data.tables.table import Row
from sayso.data.tables.writers import escape_formula
from sayso.errors import DataError

# Why a row was picked. "acted" is a random draw among a log's answers that were acted on.
Reason = Literal["random", "uncertain", "spread", "acted"]
REASON = "x_picked"
# A state as JSON, if its own cells would not give it back.
EXACT = "x_state"


def written(state: Content, columns: Sequence[str]) -> tuple[dict[str, str | None], dict[str, str]]:
    """Returns a state's cells, and `EXACT` if needed: CSV changes what looks like a formula, and keeps no types."""
    is_split = len(columns) > 1 and isinstance(state, dict) and list(state) == list(columns)
    values = cast("dict[str, Any]", state) if is_split else dict.fromkeys(columns) | {columns[0]: state}
    is_plain = all(
        isinstance(value, str) and value == escape_formula(value.strip()) and "\r" not in value
        for value in values.values()
    )
    # Without a semicolon, no part of this can become a spreadsheet's formula.
    exact = {} if state and is_plain else {EXACT: json.dumps(state).replace(";", "\\u003b")}
    texts = (each if isinstance(each, str | None) else json.dumps(each, ensure_ascii=False) for each in values.values())
    return dict(zip(values, texts, strict=True)), exact


def state(row: Row, columns: Sequence[str]) -> Content:
    """Returns a row's state, whether or not it was picked. Raises `ValueError` if it has none."""
    if row.problem or not (exact := row.cells.get(EXACT)):
        return cells.state(row, columns)
    try:
        found: Content = documents.parse(str(exact).encode(), f"its {EXACT!r} has been changed")
    except DataError as error:
        raise ValueError(str(error)) from None
    return found


def reason(row: Row) -> str | None:
    """Returns None for a row that was not picked."""
    if (name := fold(cells.cell_text(row.cells.get(REASON)))) and name not in get_args(Reason):
        raise ValueError(f"its {REASON!r} is {name[:80]!r}, and should be one of {', '.join(get_args(Reason))}")
    return name or None
