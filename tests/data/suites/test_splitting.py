"""Which rows a suite tests."""

from collections import Counter

import pandas
import pytest

from sayso import Suite, build_suite
from sayso.errors import DataError


def frame(counts):
    rows = [(f"{label} {at}", f"label {label}") for label, count in enumerate(counts) for at in range(count)]
    return pandas.DataFrame(rows, columns=["text", "label"])


def states(suite, part):
    return {case.request["state"] for case in suite.cases() if case.part == part}


def counted(suite, part, name="label"):
    return Counter(case.labels[name] for case in suite.cases() if case.part == part)


def test_each_label_gives_a_fifth_of_its_rows_and_keeps_one_to_fit_on(tmp_path):
    counts = [100, 53, 7, *[3] * 20, *[2] * 20, *[1] * 20]
    build_suite(frame(counts), label="label").save(tmp_path)
    tested, fitted = (counted(Suite.open(tmp_path), part) for part in ("test", "fit"))
    assert all(abs(tested[f"label {at}"] - count / 5) < 1 for at, count in enumerate(counts))
    assert len(fitted) == len(counts) and tested.total() == pytest.approx(260 / 5, abs=2)


def test_with_several_questions_every_option_has_a_fit_row_though_no_two_rows_have_the_same_labels():
    rows = frame([1] * 400).assign(one=[at % 20 for at in range(400)], two=[at // 20 for at in range(400)])
    suite = build_suite(rows, label=["one", "two"])
    assert len(counted(suite, "fit", "one")) == len(counted(suite, "fit", "two")) == 20
    assert 70 <= suite.manifest.test_rows <= 80


@pytest.mark.parametrize("each", [1, 2])
def test_with_several_questions_the_order_of_their_options_does_not_choose_the_test_rows(each):
    pairs = [(one, two) for one in range(100) for two in range(5)] * each
    rows = frame([len(pairs)]).assign(one=[one for one, _ in pairs], two=[two for _, two in pairs])
    tested = counted(build_suite(rows, label=["one", "two"]), "test", "two")
    assert len(tested) == 5 and max(tested.values()) < 2 * min(tested.values())


def test_a_states_copies_are_in_one_part_whatever_their_labels():
    rows = frame([50, 50])
    suite = build_suite(pandas.concat([rows.assign(label="other"), rows, rows]), label="label")
    assert suite.manifest.test_rows == 60 and states(suite, "test") == states(build_suite(rows, label="label"), "test")
    assert not states(suite, "test") & states(suite, "fit")


def test_a_suite_that_has_grown_keeps_most_of_its_test_rows_and_another_seed_does_not():
    first = states(build_suite(frame([200, 200]), label="label"), "test")
    grown, seeded = (states(build_suite(frame([300, 300]), label="label", seed=seed), "test") for seed in (0, 1))
    assert len(first & grown) > 0.8 * len(first) > 2 * len(first & seeded)


@pytest.mark.parametrize(("share", "fit_rows"), [(0, 0), (0.5, 20), (1, 40)])
def test_fit_share_sets_the_parts_sizes(share, fit_rows):
    assert build_suite(frame([30, 10]), label="label", fit_share=share).manifest.fit_rows == fit_rows


def test_in_a_split_of_the_users_a_test_row_joins_its_copy_in_the_fit_part():
    fit, test = frame([3, 3]).assign(part="train"), frame([5, 5]).assign(part="test")
    suite = build_suite(pandas.concat([fit, test]), label="label", split="part")
    assert states(suite, "test") == {"0 3", "0 4", "1 3", "1 4"}
    assert suite.notes.lines() == ["Test rows moved to the fit part, which has the same state: 6."]
    with pytest.raises(DataError, match="a state that no fit row has"):
        build_suite(pandas.concat([fit, fit.assign(part="test")]), label="label", split="part")
