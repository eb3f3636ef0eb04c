"""The measured parts of docs/benchmarks.md.

A caption reads `*On MACHINE: METHOD.*`. The page describes each machine once, and its captions name it by a letter.
"""

import re
from collections.abc import Iterable, Sequence
from string import ascii_uppercase

from benchmarks.ratios import Ratio
from tests.commands import ROOT

PAGE = ROOT / "docs" / "benchmarks.md"
_MARKS = "ᵃᵇᶜᵈᵉᶠᵍʰⁱʲ"
_MACHINE = re.compile(r"(?<=\*On ).+?(?=: )")


def _section(text: str, name: str) -> re.Match[str]:
    if not (found := re.search(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", text, re.DOTALL)):
        raise SystemExit(f"{PAGE} should have a section marked <!-- {name} -->.")
    return found


def _replace(text: str, name: str, figures: str) -> str:
    found = _section(text, name)
    return f"{text[: found.start()]}{figures}\n{text[found.end() :]}"


def _read() -> str:
    """Returns the page with the whole description of a machine in each caption."""
    text = PAGE.read_text()
    machines = dict(re.findall(r"^- \*\*Machine (\w):\*\* (.+)\.$", _section(text, "machines")[0], re.MULTILINE))
    return _MACHINE.sub(lambda name: machines[name[0].removeprefix("machine ")], text)


def write(name: str, figures: str) -> None:
    text = _replace(_read(), name, figures)
    letters = dict(zip(dict.fromkeys(_MACHINE.findall(text)), ascii_uppercase, strict=False))
    machines = "\n".join(f"- **Machine {letter}:** {machine}." for machine, letter in letters.items())
    text = _MACHINE.sub(lambda machine: f"machine {letters[machine[0]]}", text)
    PAGE.write_text(_replace(text, "machines", machines))


class Rows:
    """A section's table, whose rows may be measured at different times and on different machines.

    Each row keeps its own caption. Where they differ, a mark after the row's name says which is whose.
    """

    def __init__(self, section: str, headings: Sequence[str], order: Sequence[str]) -> None:
        """`order` has the names that a row may have. A table with other headings is discarded."""
        self._headings, self._order = headings, order
        self.cells: dict[str, list[str]] = {}
        self._captions: dict[str, str] = {}
        text = _section(_read(), section)[0]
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
    return f"{ours} runs at {ratio} the speed of {theirs}."
