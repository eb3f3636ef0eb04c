"""The benchmarks' ratios, on ways whose times are made up, and their tables."""

import random

import pytest

from benchmarks import page, peers, ratios
from benchmarks.cases import Case
from benchmarks.setup import Setup


def way(seconds, noise=0.0, seed=0):
    draw = random.Random(seed)
    return lambda piece: (1, seconds * draw.lognormvariate(0, noise))


def test_each_rival_gets_its_own_ratio_and_runs_for_the_whole_time():
    fast, slow = ratios.compare(way(2), way(1), way(25))
    assert (fast.value, slow.value, fast.ours, slow.theirs) == pytest.approx((0.5, 12.5, 0.5, 0.04))
    assert ratios.rates(way(2), way(25)) == pytest.approx([0.5, 0.04])
    assert (fast.requests, slow.requests) == (5 * ratios.FEWEST_ROUNDS, ratios.FEWEST_ROUNDS)


@pytest.mark.parametrize("noise", [0.01, 0.04])
def test_an_interval_is_narrow_enough_and_nearly_always_holds_the_true_ratio(noise):
    found = [ratios.compare(way(20, noise, seed), way(60, noise, seed + 200))[0] for seed in range(1, 201)]
    assert max(ratio.margin for ratio in found) <= 1.05
    assert sum(ratio.value / ratio.margin <= 3 <= ratio.value * ratio.margin for ratio in found) >= 180


@pytest.mark.parametrize("workload", ["unique", "growing", "preamble"])
def test_a_case_keeps_its_lengths_and_shared_openings_in_other_words(workload, monkeypatch):
    def shape(items):
        return [(len(a.state.split()), [b.state.split()[:50] == a.state.split()[:50] for b in items]) for a in items]

    monkeypatch.setattr(Setup, "gpus", 0)
    first, second = (Case(workload, 12).items(Setup(1, {}), seed) for seed in (1, 2))
    assert shape(first) == shape(second)
    assert not {item.state for item in first} & {item.state for item in second}


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Returns the lines of a section, on a page that has the sections a and b."""
    monkeypatch.setattr(page, "PAGE", tmp_path / "page.md")
    sections = "".join(f"<!-- {name} -->\n| old |\n|---|\n| 1 |\n<!-- end -->\n" for name in "ab")
    page.PAGE.write_text(f"Before.\n<!-- machines -->\n<!-- end -->\n{sections}After.\n")
    return lambda name: page.PAGE.read_text().split(f"<!-- {name} -->\n")[1].split("<!-- end -->")[0].splitlines()


def test_rows_that_are_measured_at_different_times_keep_their_own_captions(written):
    def add(name, cells, machine):
        rows = page.Rows("a", ("x", "y", "z"), ["`unique`, 1", "`wide`", "`rubric`"])
        rows.add(name, cells, f"*On {machine}: one run.*")
        page.write("a", str(rows))
        return written("a")[2:]

    first, second = "*On machine A: one run.*", "*On machine B: one run.*"
    assert add("`wide`", ["it refuses", ""], "a CPU") == ["| `wide` | it refuses |  |", "", first]
    add("`rubric`", ["", "2"], "a GPU")
    rows = ["| `unique`, 1 ᵃ | 3 | 4 |", "| `wide` ᵇ | it refuses |  |", "| `rubric` ᵃ |  | 2 |"]
    assert add("`unique`, 1", ["3", "4"], "a GPU") == [*rows, "", f"ᵃ {first}", "", f"ᵇ {second}"]
    assert written("machines") == ["- **Machine A:** a GPU.", "- **Machine B:** a CPU."]
    rows = ["| `unique`, 1 | 3 | 4 |", "| `wide` | 5 | 6 |", "| `rubric` |  | 2 |"]
    assert add("`wide`", ["5", "6"], "a GPU") == [*rows, "", first]
    assert written("machines") == ["- **Machine A:** a GPU."]


def test_the_page_describes_a_machine_once_however_many_tables_it_measured(written):
    setup = Setup(1, {"hybrid": "my/model"})
    page.write("a", setup.describe("hybrid", "in turns"))
    page.write("b", setup.describe(method="one run"))
    assert written("a") + written("b") == ["*On machine A: my/model; in turns.*", "*On machine A: one run.*"]
    text = page.PAGE.read_text()
    assert (text.count(setup.machine), text[:7], text[-7:]) == (1, "Before.", "After.\n")


@pytest.mark.parametrize("kind", ["hybrid", "attention"])
def test_the_benchmarks_read_the_real_page_and_write_it_back_unchanged(kind, tmp_path, monkeypatch):
    text = page.PAGE.read_text()
    monkeypatch.setattr(page, "PAGE", tmp_path / "page.md")
    page.PAGE.write_text(text)
    page.write(f"peers-{kind}", str(peers.rows_of(kind)))
    assert page.PAGE.read_text() == text
