"""A fine-tuned classifier against transformers' pipeline, and the ways to ask its one question."""

import pytest

import sayso
from sayso import CheckpointError, Decider, InvalidRequestError, TooLongError, UnsupportedRequestError
from sayso.runtime.calibration.file import Threshold
from tests import samples
from tests.fitting.parts import file_for, fit_for
from tests.head_families import CLASSES, bert
from tests.releases import edit_json

STATES = ["My card was charged twice.", "", "Très  Bien 客户 😞", "late " * 510]
CHOICE = {"type": "choice", "criteria": dict.fromkeys(CLASSES)}
TURNED = {"type": "choice", "instructions": "Who?", "criteria": dict.fromkeys(reversed(CLASSES), "A team")}


@pytest.fixture(scope="module")
def decider(release_of):
    with Decider(release_of("classifier")) as decider:
        yield decider


def test_it_gives_the_pipelines_scores_by_name_and_by_its_options_in_any_order(decider, release_of):
    from transformers import pipeline

    expected = pipeline("text-classification", str(release_of("classifier")), device="cpu")(STATES, top_k=None)
    decisions = decider.decide_many(STATES, {"named": "label", "written": CHOICE, "turned": TURNED})
    for decision, scores in zip(decisions, expected, strict=True):
        for answer in decision.answers.values():
            assert answer.probabilities == pytest.approx({s["label"]: s["score"] for s in scores}, abs=1e-4)
            assert (answer.choice, answer.x_fit, answer.x_act) == (scores[0]["label"], None, None)
    assert decisions[-1].usage.computed_tokens == 512
    assert list(decisions[0].answers["turned"].probabilities) == CLASSES[::-1]


def test_its_classes_are_its_one_saved_question(decider):
    [saved] = decider.questions()
    assert (saved.name, saved.type, list(saved.criteria), saved.fit) == ("label", "choice", CLASSES, None)


@pytest.mark.parametrize(
    "question", [samples.noul(), samples.score(CLASSES), CHOICE | {"criteria": dict.fromkeys(CLASSES[:2])}], ids=str
)
def test_any_other_question_is_refused_with_the_one_that_it_can_answer(decider, question):
    with pytest.raises(
        UnsupportedRequestError, match="'label', a choice among 'billing', 'shipping', 'other'"
    ) as error:
        decider.decide("A box.", {"q": question})
    assert error.value.lacks_fit


def test_another_name_and_a_long_state_are_refused(decider):
    with pytest.raises(InvalidRequestError, match="saved questions are 'label'"):
        decider.decide("A box.", {"q": "team"})
    with pytest.raises(TooLongError, match=r"needs 513 tokens.* is 512"):
        decider.decide("late " * 511, {"q": "label"})


def test_calibrating_gives_it_a_threshold_however_it_is_asked(decider, release_of, tmp_path):
    import pandas

    states = [samples.words(6, seed) for seed in range(300)]
    labels = [decision.answers["q"].choice for decision in decider.decide_many(states, {"q": "label"})]
    frame = pandas.DataFrame({"text": states, "team": labels})
    suite = sayso.build_suite(frame, label="team", questions={"team": CHOICE | {"instructions": "Which team?"}})
    sayso.calibrate(sayso.evaluate(suite, decider), max_error=0.1).save(tmp_path / "fits.json")
    with Decider(release_of("classifier"), calibration=str(tmp_path / "fits.json")) as served:
        answers = served.decide(states[0], {"a": "label", "b": "team", "team": CHOICE, "c": TURNED}).answers.values()
        assert {(saved.name, saved.fit) for saved in served.questions()} == {
            (n, "question:team") for n in ("label", "team")
        }
    first, *others = answers
    assert first.x_fit == "question:team" and first.x_act is not None
    for other in others:
        assert (other.x_fit_id, other.x_act) == (first.x_fit_id, first.x_act)
        assert other.probabilities == pytest.approx(first.probabilities)


def test_a_question_that_was_learned_on_it_keeps_its_own_fit(open_checkpoint, release_of):
    checkpoint = open_checkpoint(folder := release_of("classifier"))
    own = fit_for("label", CHOICE, threshold=Threshold(top=0.5, max_error=0.1, risk=0.1))
    fits = file_for(checkpoint, fit_for("next", TURNED, checkpoint.feature_count), own)
    with Decider(folder, calibration=fits) as decider:
        answers = decider.decide("A box.", {"a": TURNED, "b": "label", "c": "next"}).answers.values()
    assert [answer.x_fit for answer in answers] == ["learned:next", "question:label", "learned:next"]


def test_it_may_have_more_classes_than_a_prompt_could_list(tmp_path):
    with Decider(bert(tmp_path, [f"class {at}" for at in range(300)])) as decider:
        assert len(decider.decide("A box.", {"q": "label"}).answers["q"].probabilities) == 300


@pytest.mark.parametrize("classes", [CLASSES, ["toxic"]], ids=len)
def test_a_multi_label_classifier_answers_a_set_as_the_pipeline_does(tmp_path, classes):
    from transformers import pipeline

    folder = bert(tmp_path, classes, problem_type="multi_label_classification")
    expected = pipeline("text-classification", str(folder), device="cpu")(STATES, top_k=None)
    with Decider(folder) as decider:
        turned = sayso.Set(criteria=dict.fromkeys(reversed(classes)))
        decisions = decider.decide_many(STATES, {"named": "label", "turned": turned})
        assert [(saved.name, saved.type) for saved in decider.questions()] == [("label", "set")]
        for other in (CHOICE, sayso.Set(criteria={"spam": None})):
            with pytest.raises(UnsupportedRequestError, match=f"'label', a set among '{classes[0]}'"):
                decider.decide("A box.", {"q": other})
    for decision, scores in zip(decisions, expected, strict=True):
        for answer in decision.answers.values():
            assert answer.probabilities == pytest.approx({s["label"]: s["score"] for s in scores}, abs=1e-4)
            assert set(answer.set) == {s["label"] for s in scores if s["score"] > 0.5}
    assert decisions[-1].usage.computed_tokens == 512


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"problem_type": "regression"}, "problem_type is 'regression'"),
        ({"id2label": {"0": "a", "1": "a", "2": "b"}}, "a different name each"),
        ({"id2label": {"1": "a", "2": "b"}}, "id2label should name the classes"),
        ({"sentence_transformers": {"version": "5"}}, "classifies pairs"),
        ({"decision_config": {"a": 1}}, "d3 checkpoint"),
    ],
)
def test_a_classifier_that_would_be_read_wrongly_is_refused(open_checkpoint, release_of, copy_of, fields, message):
    edit_json((folder := copy_of(release_of("classifier"))) / "config.json", **fields)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(folder)
