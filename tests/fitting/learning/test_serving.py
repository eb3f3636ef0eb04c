"""How a replica finds a question's fit and applies it."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy
import pytest
from scipy.special import softmax

from sayso import Decider, InvalidRequestError, SettingsError, UnsupportedRequestError
from sayso.runtime.calibration import source
from sayso.runtime.calibration.file import Threshold
from tests import releases, samples
from tests.fitting.parts import file_for, fit_for, wide
from tests.oracle import FLOAT32, assert_agrees
from tests.tickets import invoke

STATE = "The box was wet. " + samples.words(100, 0)
TEAM = {"type": "choice", "instructions": {"a": 1, "b": 2}, "criteria": {"x": {"p": 1, "q": 2}, "y": None, "z": "Zed"}}
TURNED = {
    "type": "choice",
    "instructions": {"b": 2, "a": 1},
    "criteria": {"z": "Zed", "x": {"q": 2, "p": 1}, "y": None},
}
LEARNED = {"late": samples.noul("Late?"), "urgency": samples.score(), "wide": wide(4096), "five": samples.choice(5)}
THRESHOLD = Threshold(top=0.5, max_error=0.05, risk=0.1)


@pytest.fixture(scope="module")
def fits():
    learned = {name: fit_for(name, question, 256, threshold=THRESHOLD) for name, question in LEARNED.items()}
    return learned | {"team": fit_for("team", TEAM, option_biases=[0.5, 0, -1])}


@pytest.fixture(scope="module")
def text(open_checkpoint, llama, fits):
    return file_for(open_checkpoint(llama), *fits.values())


@pytest.fixture(scope="module")
def decider(llama, text):
    with Decider(llama, calibration=text, repeat_cache_mib=0) as decider:
        yield decider


def test_a_learned_answer_is_its_head_on_the_oracles_features(decider, fits, llama, oracle_for):
    answers = decider.decide(STATE, LEARNED | {"plain": samples.noul()}).answers
    for name in LEARNED:
        expected = softmax(fits[name].head.matrix() @ oracle_for(llama).features(STATE) / 2)
        assert_agrees(answers[name], expected, FLOAT32)
        assert (answers[name].x_fit, answers[name].x_act) == (f"learned:{name}", expected.max() >= 0.5)
    assert {answers[name].x_act for name in LEARNED} == {True, False}
    assert_agrees(answers["plain"], oracle_for(llama).probabilities(STATE, samples.noul()), FLOAT32)
    assert answers["plain"].model_dump().keys() == {"type", "noul"}


def test_learned_questions_share_one_reading_that_holds_no_option(decider):
    one = decider.decide(samples.words(100, 1), {"late": LEARNED["late"]}).usage
    every = decider.decide(samples.words(100, 2), LEARNED).usage
    assert every.computed_tokens <= every.input_tokens == one.input_tokens and every.output_tokens == len(LEARNED)


def test_options_and_keys_in_another_order_get_the_fitted_answer_in_their_own_order(decider, llama, oracle_for):
    five = LEARNED["five"] | {"criteria": dict.fromkeys(numpy.roll(list(LEARNED["five"]["criteria"]), 2).tolist())}
    fitted = decider.decide(STATE, {"team": TEAM, "five": LEARNED["five"]}).answers
    turned = decider.decide(STATE, {"team": TURNED, "five": five}).answers
    logs = numpy.log(oracle_for(llama).probabilities(STATE, TEAM))
    assert_agrees(fitted["team"], softmax(logs / 2 + [0.5, 0, -1]), FLOAT32)
    for name, question in (("team", TURNED), ("five", five)):
        assert list(turned[name].probabilities) == list(question["criteria"])
        assert turned[name].probabilities == pytest.approx(fitted[name].probabilities, abs=1e-5)
        assert turned[name].x_fit == fitted[name].x_fit


def test_a_version_1_fit_still_matches_only_exactly(open_checkpoint, llama, make_request):
    checkpoint = open_checkpoint(llama, calibration=file_for(open_checkpoint(llama), fit_for("team", TEAM, asked=None)))
    assert checkpoint.plans(make_request(STATE, {"any": TEAM}))[0].match
    with pytest.raises(UnsupportedRequestError, match="fitted with other instructions"):
        checkpoint.plans(make_request(STATE, {"team": TURNED}))


def test_a_scores_levels_in_another_order_are_another_question(decider):
    assert decider.decide(STATE, {"q": samples.score(("high", "medium", "low"))}).answers["q"].x_fit is None


@pytest.mark.parametrize("count", [256, 4097])
def test_a_choice_without_a_learned_fit_keeps_its_limit(decider, count):
    with pytest.raises(InvalidRequestError, match=rf"questions.q.choice.criteria: .*255 options.*has {count}"):
        decider.decide(STATE, {"q": wide(count)})


def test_ask_shows_how_a_question_differs_from_the_fitted_one(text, tmp_path):
    (tmp_path / "fits.json").write_text(text)
    questions = {"renamed": samples.noul("Late? "), "team": TEAM | {"instructions": "Who?"}, "same": TURNED}
    (tmp_path / "request.json").write_text(json.dumps({"state": "", "questions": questions}))
    shown = invoke(f"ask {tmp_path}/request.json --diff {tmp_path}/fits.json")
    for line in ("renamed: it has no fit", '- "instructions": "Late?",', '+ "instructions": "Late? ",'):
        assert line in shown
    assert "team: it would be refused" in shown and "same: its fit is question:team" in shown


def test_the_provenance_has_the_files_own_hash_and_its_fits(decider, text):
    assert decider.provenance.calibration_file_sha256 == hashlib.sha256(text.encode()).hexdigest()
    assert [fit["name"] for fit in decider.provenance.fits] == [*(f"learned:{n}" for n in LEARNED), "question:team"]


def test_replicas_get_a_small_file_as_text_and_a_large_one_by_its_hash(text, open_checkpoint, llama, tmp_path):
    (path := tmp_path / "fits.json").write_text(small := file_for(open_checkpoint(llama), fit_for("team", TEAM)))
    assert source.pin(str(path)) == small
    path.write_text(text)
    pinned = source.pin(str(path))
    assert pinned == f"{path}#sha256={hashlib.sha256(text.encode()).hexdigest()}"
    assert source.open_fits(pinned).feature_counts == {256}
    path.write_text(small)
    with pytest.raises(SettingsError, match="has changed"):
        source.open_fits(pinned)
    for wrong in (f"{pinned}  fits.json", f"{path}#sha256="):
        with pytest.raises(SettingsError, match="64 hexadecimal digits"):
            source.open_fits(wrong)
    assert source.pin("/only/on/the/workers.json") == "/only/on/the/workers.json"


def test_a_fit_moves_between_the_hub_and_a_folder_until_any_byte_of_the_weights_differs(
    open_checkpoint, minilm, tmp_path
):
    copy, fit = shutil.copytree(minilm, tmp_path / "copy"), fit_for("late", LEARNED["late"], 384)
    hub = open_checkpoint(releases.MINILM)
    open_checkpoint(releases.MINILM, calibration=file_for(open_checkpoint(copy), fit))
    files = file_for(hub, fit), file_for(before := open_checkpoint(copy), fit)
    assert open_checkpoint(copy, calibration=files[0]).provenance("transformers").model_id != hub.source.id
    old_id = before.source.id
    with Path(copy / "model.safetensors").open("r+b") as file:
        file.seek(-5, 2)
        file.write(b"\x01")
    assert before.source.id == old_id
    for text in files:
        with pytest.raises(SettingsError, match="weights have another hash"):
            open_checkpoint(copy, calibration=text)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [('"weights": "', '"weights": "AAAAAAAA', "head"), ('"Late?"', '"Early?"', "not the question that was fitted")],
)
def test_a_damaged_file_stops_the_start(open_checkpoint, llama, text, old, new, reason):
    with pytest.raises(SettingsError, match=reason):
        open_checkpoint(llama, calibration=text.replace(old, new, 1))


def test_a_head_of_another_width_or_an_engine_without_features_stops_the_start(open_checkpoint, llama, text):
    with pytest.raises(SettingsError, match="reads 10 features, and this model gives 256"):
        open_checkpoint(llama, calibration=file_for(open_checkpoint(llama), fit_for("q", samples.noul(), 10)))
    with pytest.raises(SettingsError, match="llama-server engine may leave labels out"):
        open_checkpoint(llama, calibration=text, engine="llama-server")
