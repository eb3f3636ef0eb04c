"""Decides every row of a data frame."""

from collections.abc import Sequence
from typing import TypeVar, cast

import narwhals
import pyarrow
from pydantic import BaseModel

from sayso.client.base import BaseDecider
from sayso.core.typed import QuestionMap, questions_of
from sayso.data.batch import Batch, worded
from sayso.data.columns import Columns
from sayso.data.jobs import PinnedDecider, Progress
from sayso.data.tables import cells, writers
from sayso.data.tables.table import Frame, Wanted, listed

FrameT = TypeVar("FrameT")


def decide_table(
    frame: FrameT,
    questions: QuestionMap | type[BaseModel],
    decider: BaseDecider,
    *,
    text: str | Sequence[str] = "text",
    ids: str | Sequence[str] = (),
    keep_columns: bool = False,
    concurrency: int | None = None,
    progress: Progress | None = None,
) -> FrameT:
    """Asks `questions` of each row of `frame`. Returns the same kind of frame, with the columns of `sayso batch`.

        decided = sayso.decide_table(tickets, {"refund": sayso.Noul(instructions="Is a refund wanted?")}, client)

    `frame` is from pandas, Polars or Arrow, and `decider` is a `Decider` or a `Client`. `text` names the column that
    is the state, or several. `ids` names the columns to pass through, and `keep_columns` passes them all.
    `concurrency` caps the rows in flight. `progress` is called with a step's name, the rows done and all rows.
    A row that fails has its reason in `error`. It raises `DataError` if the model or its fits change meanwhile.
    """
    table, asked = Frame(frame), cells.checked(questions_of(questions), "The questions", with_names=True)
    batch = Batch(table, asked, listed(text), listed(ids))
    # The columns that pass through are taken from the frame itself, so they keep their types and its index.
    source = table.frame.rename({name: str(name) for name in table.frame.columns})
    kept = Wanted(source.columns if keep_columns else list(batch.kept)).find(source.columns, None)
    pinned = PinnedDecider.of(decider, concurrency, progress)
    batch.questions = worded(asked, decider)
    columns = Columns(batch.questions, dict.fromkeys(kept, "null"), pinned)
    own = {name: kind for name, kind in columns.types().items() if name not in kept}
    rows = (columns.cells(*decided)[-len(own) :] for decided in batch.decide(pinned))
    found = pyarrow.concat_tables(writers.arrow_tables(own, rows)).combine_chunks()
    decided = narwhals.from_arrow(found, backend=source.implementation)
    source = source.select(**{name: source[:, at] for name, at in kept.items()}) if kept else source
    return cast("FrameT", source.with_columns(*decided.iter_columns()).select(*kept, *own).to_native())
