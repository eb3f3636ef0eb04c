"""Retraining: a new fit replaces an old one only if it is no worse."""

import json
import random
from pathlib import Path

import numpy
import pandas
import pytest

import sayso
from sayso.core import documents
from sayso.errors import DataError
from sayso.fitting.replacement import Candidate, judge
from sayso.fitting.rows import Rows
from sayso.runtime.calibration.file import Calibration, Threshold
from sayso.runtime.calibration.seen import SeenStates
from tests.commands import ROOT
from tests.fitting.parts import fit_for
from tests.tickets import TEAM, TEAMS, invoke

BANKING = pandas.read_csv(ROOT / "examples/banking.csv").sample(frac=1, random_state=0)
STATES = [documents.digest(at) for at in range(1000)]


@pytest.fixture(scope="module")
def learn(minilm, tmp_path_factory):
    store = tmp_path_factory.mktemp("store") / "features"
    with sayso.Decider(minilm, engine="transformers") as decider:

        def learned(frame, max_error=None, **more):
            suite = sayso.build_suite(frame, label="intent", **more)
            return sayso.learn(suite, decider, max_error=max_error, store=store)

        yield learned


def misled(frame, share):
    """Gives a share of the rows a label at random."""
    draw, labels = random.Random(0), sorted(set(frame["intent"]))
    return frame.assign(intent=[draw.choice(labels) if draw.random() < share else each for each in frame["intent"]])


def test_a_suite_that_has_grown_replaces_its_fit_and_wrong_labels_do_not(folder, learn):
    path = Path("fits.json")
    learn(BANKING[:600]).save(path)
    first = path.read_bytes()
    grown = learn(BANKING)
    assert "rows that neither learned from" in grown.save(path)[0]
    good = path.read_bytes()
    assert Path("fits.json.old-1").read_bytes() == first != good
    assert grown.save(path) == ["fits.json has these fits already."] and path.read_bytes() == good
    [fit] = Calibration.read(path).fits
    assert fit.scores.accuracy == grown.fitted[0].test.accuracy and fit.date and fit.suite_sha256

    worse = learn(misled(BANKING, 0.4))
    with pytest.raises(DataError, match=r"does not replace learned:intent\. On \d+ rows that neither .* `force=True`"):
        worse.save(path)
    assert path.read_bytes() == good
    worse.save(path, force=True)
    assert path.read_bytes() == Path("fits.json.refused").read_bytes()
    assert Path("fits.json.old-2").read_bytes() == good


def test_a_threshold_can_be_added_though_it_takes_rows_from_the_fit(folder, learn):
    learn(BANKING).save("fits.json")
    learn(BANKING, max_error=0.05).save("fits.json")
    assert Calibration.read(Path("fits.json")).fits[0].threshold


def test_an_evaluation_says_that_fits_from_another_suite_may_have_seen_its_rows(folder, learn, minilm):
    learn(BANKING[:200]).save("fits.json")
    with sayso.Decider(minilm, calibration="fits.json") as decider:
        for seed in (0, 1):
            report = sayso.evaluate(sayso.build_suite(BANKING[:200], label="intent", seed=seed), decider)
            assert ("from another suite" in str(report)) == bool(seed)


def test_labels_that_have_all_changed_their_meaning_replace_nothing(folder, learn):
    learn(BANKING).save("fits.json")
    names = sorted(set(BANKING["intent"]))
    shifted = BANKING.assign(intent=BANKING["intent"].map(dict(zip(names, numpy.roll(names, 1), strict=True))))
    with pytest.raises(DataError, match="labels may have changed their meaning"):
        learn(shifted).save("fits.json")


def test_a_new_option_is_saved_unless_the_old_ones_get_much_worse(folder, learn):
    learn(BANKING[BANKING["intent"] != "report_fraud"][:350]).save("fits.json")
    noisy = misled(BANKING, 0.8).where(BANKING.index.to_series() % 4 > 0, BANKING, axis=0)
    noisy["part"] = ["train" if at % 4 else "test" for at in noisy.index]
    with pytest.raises(DataError, match=r"ask by name\. On \d+ rows of the old options"):
        learn(noisy, split="part").save("fits.json")
    learn(BANKING).save("fits.json")
    assert [len(fit.asked.options) for fit in Calibration.read(Path("fits.json")).fits] == [15, 14]


def test_rows_that_the_old_fit_learned_from_do_not_count(folder, learn):
    learn(BANKING[:300], fit_share=1).save("fits.json")
    with pytest.raises(DataError, match="There are 0 rows that neither learned from, and a comparison needs 30"):
        learn(BANKING[:300], fit_share=0.5).save("fits.json")


def test_the_commands_refuse_a_worse_fit_and_take_force(folder, llama):
    for name, usual in (("good", 0), ("bad", 1)):
        rows = [
            f"{name} {n},{TEAMS[usual if n < 30 and n % 10 else 2 * (n % 10 == 0)]},{'train' if n < 30 else 'test'}"
            for n in range(90)
        ]
        Path("rows.csv").write_text("\n".join(["text,label,part", *rows]))
        invoke(f"suite build rows.csv --question team.json --split part -o {name}")
        invoke(f"eval {name} --model {llama} --engine transformers -o {name}-run")
    invoke("calibrate good-run --per question")
    assert "has these fits already" in invoke("calibrate good-run --per question", "stderr")
    for line in ("calibrate bad-run --per question", f"learn bad --model {llama} --engine transformers --sample 0"):
        before = Path("calibration.json").read_bytes()
        with pytest.raises(DataError, match=r"calibration\.json is unchanged.* give --force"):
            invoke(line)
        assert Path("calibration.json").read_bytes() == before
        [forced] = json.loads(invoke(f"{line} --force --json"))
        assert [fit.id for fit in Calibration.read(Path("calibration.json")).fits] == [forced["fit"]["id"]]


@pytest.fixture
def rows():
    """A model's answers that are calibrated at a temperature of 1."""
    draw = numpy.random.default_rng(0)
    logits = draw.normal(0, 2, (len(STATES), 3))
    labels = (logits + draw.gumbel(size=logits.shape)).argmax(axis=1)
    return Rows.of(logits, dict(enumerate(labels)), STATES)


def cut(top, max_error=0.1):
    return Threshold(top=top, max_error=max_error, risk=0.1)


@pytest.mark.parametrize(
    ("change", "may_replace"),
    [
        ({"temperature": 1.05}, True),
        ({"temperature": 3, "threshold": cut(0.4)}, False),
        ({"option_biases": [2, 0, 0]}, False),
        ({"threshold": cut(0.99)}, False),
        ({"threshold": cut(0.99, max_error=0.01)}, True),
    ],
)
def test_worse_means_less_right_or_less_calibrated_or_acting_on_far_less(rows, change, may_replace):
    old = fit_for("team", TEAM, temperature=1, threshold=cut(0.8))
    found = judge(Candidate(old.model_copy(update=change), rows), old, is_same_model=True)
    assert found.may_replace == may_replace and "1,000 rows that the old one may have learned from" in found.evidence


@pytest.mark.parametrize(("learned_from", "may_replace"), [(20, True), (10, False)])
def test_chance_excuses_a_small_fall_unless_the_new_fit_has_fewer_rows(rows, learned_from, may_replace):
    old, few = fit_for("team", TEAM, temperature=1), rows.take(numpy.arange(len(STATES)) < 100)
    new = old.model_copy(update={"option_biases": [0, 0.3, 0], "rows": learned_from})
    assert judge(Candidate(new, few), old, is_same_model=True).may_replace == may_replace


def test_a_head_with_its_options_in_another_order_is_compared_by_their_names(rows):
    old = fit_for("team", TEAM, 3)
    head = type(old.head).rounded(old.head.matrix()[::-1], numpy.zeros(3), numpy.zeros(3))
    new = fit_for("team", TEAM | {"criteria": dict.fromkeys(reversed(TEAMS))}, head=head)
    accuracy = f"{(numpy.argmax(rows.inputs @ head.matrix().T, axis=1) == rows.labels).mean():.1%}"
    found = judge(Candidate(new, rows), old, is_same_model=True)
    assert found.may_replace and f"{accuracy} against the old one's {accuracy}" in found.evidence


@pytest.mark.parametrize(("count", "share"), [(1001, 0.78), (100_000, 0.13)])
def test_a_fits_record_of_its_states_misses_none_stays_small_and_takes_many_others_for_them(count, share):
    learned = [documents.digest(f"learned {at}") for at in range(count)]
    seen = SeenStates.model_validate_json(text := SeenStates.holding(learned).model_dump_json())
    assert not seen.lacks(learned).any() and len(text) < 11_000
    assert seen.lacks(STATES).mean() == pytest.approx(share, abs=0.04)
