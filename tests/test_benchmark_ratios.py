"""The benchmarks' ratios, on ways whose times are made up, and their tables."""

import random

import pytest

from benchmarks import page, ratios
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


def test_rows_that_are_measured_at_different_times_keep_their_own_captions(tmp_path, monkeypatch):
    def add(name, cells, caption):
        rows = page.Rows("a", ("x", "y", "z"), ["`unique`, 1", "`wide`", "`rubric`"])
        rows.add(name, cells, caption)
        page.write("a", str(rows))
        return (tmp_path / "page.md").read_text().splitlines()[4:]

    monkeypatch.setattr(page, "DOCS", tmp_path)
    (tmp_path / "page.md").write_text("Before.\n<!-- a -->\n| old |\n|---|\n| 1 |\n<!-- end -->\nAfter.\n")
    end = ["<!-- end -->", "After."]
    assert add("`wide`", ["it refuses", ""], "*Here.*") == ["| `wide` | it refuses |  |", "", "*Here.*", *end]
    add("`rubric`", ["", "2"], "*There.*")
    rows = ["| `unique`, 1 ᵃ | 3 | 4 |", "| `wide` ᵇ | it refuses |  |", "| `rubric` ᵃ |  | 2 |"]
    assert add("`unique`, 1", ["3", "4"], "*There.*") == [*rows, "", "ᵃ *There.*", "", "ᵇ *Here.*", *end]
    rows = ["| `unique`, 1 | 3 | 4 |", "| `wide` | 5 | 6 |", "| `rubric` |  | 2 |"]
    assert add("`wide`", ["5", "6"], "*There.*") == [*rows, "", "*There.*", *end]
