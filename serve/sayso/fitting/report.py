"""A run as one HTML page that loads nothing and runs no script."""

import base64
import io
from importlib.resources import files

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sayso.core.decision import Content, as_text
from sayso.data.run import Run
from sayso.data.tables.cells import shown
from sayso.fitting import scores
from sayso.fitting.scores import Graded
from sayso.fitting.summary import MOST_WRONG_ROWS, Summary, by_question, table

MOST_CHARACTERS = 500
_INK, _GUIDE = "#2457c5", "#8a8f98"


def page(run: Run, summary: Summary, texts: dict[int, Content], levels: dict[str, dict[str, Content | None]]) -> bytes:
    unseen, wrong = scores.unseen_part(run), scores.wrong_answers(run.outcomes)
    graded = Graded.of(scores.answers_of(run.outcomes, unseen))
    template: jinja2.Template = jinja2.Template(
        files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True
    )
    return template.render(
        summary=summary,
        target=run.header.target,
        table=table(summary.parts),
        by_question=by_question(summary.questions),
        has_several=len({a.question for a in scores.answers_of(run.outcomes) if a.label is not None}) > 1,
        unseen=unseen,
        plots=len(graded.top) and (_reliability(graded), _coverage(graded, summary.parts[unseen].rows, summary)),
        wrong=wrong[:MOST_WRONG_ROWS],
        wrong_count=len(wrong),
        texts={index: _shortened(state) for index, state in texts.items()},
        most_characters=MOST_CHARACTERS,
        names=_option_names(run, levels),
        likeliest=scores.likeliest,
        top_of=scores.top_of,
        shown=shown,
    ).encode(errors="backslashreplace")


def _option_names(run: Run, levels: dict[str, dict[str, Content | None]]) -> dict[tuple[str, str], str]:
    """Returns, by a question's hash and an option, the words for an option whose own name says too little."""
    # The run itself has the levels of a question with many rows.
    levels = {digest: asked.options for digest, asked in (run.header.questions or {}).items()} | levels
    names: dict[tuple[str, str], str] = {}
    for digest, kind in {(answer.question_sha256, answer.type) for answer in scores.answers_of(run.outcomes)}:
        if kind == "noul":
            names |= {(digest, "false"): "no", (digest, "true"): "yes"}
        elif kind == "score":
            names |= {(digest, level): _shortened(text or level) for level, text in levels.get(digest, {}).items()}
    return names


def _shortened(content: Content) -> str:
    text = as_text(content)
    return text if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]}…"


def _reliability(graded: Graded) -> str:
    axes, bins = _axes("top probability", "accuracy"), scores.reliability(graded)
    intervals = [scores.wilson(round(b.accuracy * b.rows), b.rows) for b in bins]
    tops = [b.top for b in bins]
    axes.plot([0, 1], [0, 1], "--", color=_GUIDE, linewidth=1)
    axes.vlines(tops, [low for low, _ in intervals], [high for _, high in intervals], color=_INK, alpha=0.35)
    axes.plot(tops, [b.accuracy for b in bins], "o-", color=_INK, clip_on=False)
    for b in bins:
        axes.annotate(f"{b.rows:,}", (b.top, b.accuracy), (5, -12), textcoords="offset points", fontsize=8)
    return _data_url(axes)


def _coverage(graded: Graded, rows: int, summary: Summary) -> str:
    axes, (covered, accuracies) = _axes("coverage", "accuracy"), scores.coverage_curve(graded)
    axes.axhline(summary.precision, linestyle="--", color=_GUIDE, linewidth=1)
    axes.plot(covered / rows, accuracies, color=_INK, marker="o", markevery=[-1], clip_on=False)
    return _data_url(axes)


def _axes(across: str, up: str) -> Axes:
    axes = Figure((4.4, 4), layout="constrained").subplots()
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return axes


def _data_url(axes: Axes) -> str:
    assert isinstance(axes.figure, Figure)
    # A fixed salt and no date make a run always give the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "sayso"}):
        axes.figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
