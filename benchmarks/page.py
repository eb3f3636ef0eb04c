"""The generated parts of the docs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.ratios import Ratio
from tests.commands import ROOT

DOCS = ROOT / "docs"
_MARKS = "ᵃᵇᶜᵈᵉᶠᵍʰⁱʲ"


def _find(name: str) -> tuple[Path, re.Match[str]]:
    section = re.compile(rf"<!-- {name} -->\n(.*?)<!-- end -->", re.DOTALL)
    found = [(path, match) for path in DOCS.glob("*.md") if (match := section.search(path.read_text()))]
    if len(found) != 1:
        raise SystemExit(f"One page in {DOCS} should have a section marked <!-- {name} -->.")
    return found[0]


def write(name: str, figures: str) -> None:
    path, match = _find(name)
    path.write_text(f"{match.string[: match.start(1)]}{figures}\n{match.string[match.end(1) :]}")


class Rows:
    """A section's table, whose rows may be measured at different times and on different machines.

    Each row keeps its own caption. Where they differ, a mark after the row's name says which is whose.
    """

    def __init__(self, section: str, headings: Sequence[str], order: Sequence[str]) -> None:
        """`order` has the names that a row may have. A table with other headings is discarded."""
        self._headings, self._order = headings, order
        self.cells: dict[str, list[str]] = {}
        self._captions: dict[str, str] = {}
        text = _find(section)[1][1]
        if text.startswith(table(headings, [])):
            captions = dict(re.findall(rf"^([{_MARKS}]?) ?(\*.+\*)$", text, re.MULTILINE))
            for name, mark, cells in re.findall(rf"^\| (.+?) ?([{_MARKS}]?) \| (.*) \|$", text, re.MULTILINE)[1:]:
                self.add(name, cells.split(" | "), captions[mark])

    @property
    def names(self) -> list[str]:
        return [name for name in self._order if name in self.cells]

    def add(self, name: str, cells: list[str], caption: str) -> None:
        self.cells[name], self._captions[name] = cells, caption

    def __str__(self) -> str:
        captions = list(dict.fromkeys(self._captions[name] for name in self.names))
        marks = dict(zip(captions, _MARKS if len(captions) > 1 else [""], strict=False))
        rows = [(f"{name} {marks[self._captions[name]]}".strip(), *self.cells[name]) for name in self.names]
        notes = [f"{mark} {caption}".strip() for caption, mark in marks.items()]
        return "\n\n".join([table(self._headings, rows), *notes])


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def speed(ours: str, theirs: str, ratio: Ratio) -> str:
    return table(("this", "against", "speed", "requests"), [(ours, theirs, ratio, f"{ratio.requests:,}")])


def bars(name: str, title: str, groups: Sequence[str], series: Mapping[str, Sequence[float | None]]) -> str:
    """Draws ratios as bars beside the page, and returns the line that shows them."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(series)
    for index, (label, values) in enumerate(series.items()):
        known = {at + (index + 0.5) * width - 0.4: value for at, value in enumerate(values) if value is not None}
        axes.bar_label(axes.bar(list(known), list(known.values()), width, label=label), fmt="%.1f", fontsize=7)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set_xticks(range(len(groups)), [group.replace(", ", ",\n") for group in groups], fontsize=8)
    axes.set_title(title, fontsize=10)
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)
    path = DOCS / "plots" / f"{name}.svg"
    path.parent.mkdir(exist_ok=True)
    # The same figures give the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
    return f"![{title}](plots/{path.name})"
