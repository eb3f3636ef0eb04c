"""Each distinct question is parsed once, and no two that differ are taken for one."""

import enum
import pickle

import pytest

from sayso import Choice, InvalidRequestError
from sayso.core import documents
from sayso.core.answers import answer
from sayso.core.memo import Memo
from sayso.core.questions import parse_questions, validate
from sayso.core.requests import SystemOneRequest


def choice(criteria):
    return {"q": {"type": "choice", "criteria": criteria}}


def test_a_question_that_comes_again_is_the_same_object_except_for_another_tenant():
    def parsed(tenant):
        body = {"state": "", "questions": choice({"again": None, "b": "B"})}
        return validate(SystemOneRequest, body, context=tenant).questions[0]

    assert parsed("acme") is parsed("acme") is not parsed("other")


def test_only_a_question_that_comes_again_is_hashed_and_its_hash_travels_with_it():
    questions = choice({"twice": None, "b": "B"})
    expected = documents.digest(["choice", None, questions["q"]["criteria"]]).encode()
    assert [expected in pickle.dumps(parse_questions(questions)) for _ in range(2)] == [False, True]


def test_the_order_of_keys_and_the_types_of_values_tell_questions_apart():
    alike = [{"a": {"n": n}, "b": None} for n in (1, 1.0, True, "1")]
    alike += [{"b": None, "a": {"n": 1}}, {"a": {"n": 1, "m": 2}, "b": None}, {"a": {"m": 2, "n": 1}, "b": None}]
    for criteria in alike * 2:
        [question] = parse_questions(choice(criteria))
        assert repr(question.options) == repr(criteria)
        assert pickle.loads(pickle.dumps(question)).sha256 == documents.digest(["choice", None, criteria])


@pytest.mark.parametrize("make", [lambda criteria: choice(criteria)["q"], lambda criteria: Choice(criteria=criteria)])
def test_a_caller_who_changes_a_question_gets_the_new_one_and_leaves_the_old_one_whole(make):
    questions = {"q": make({"a": (nested := {"n": 1})})}
    [before], nested["n"] = parse_questions(questions), 2
    assert (before.options, parse_questions(questions)[0].options) == ({"a": {"n": 1}}, {"a": {"n": 2}})


def test_a_caller_who_changes_an_answers_legend_changes_no_later_one():
    questions = {"q": {"type": "score", "criteria": [{"levels": [1]}, "high"]}}
    answer(*parse_questions(questions), [0.5, 0.5]).legend["0"]["levels"].append(2)
    assert parse_questions(questions)[0].options["0"] == {"levels": [1]}


def test_a_question_that_cannot_be_pickled_is_still_parsed():
    class Text(enum.StrEnum):
        WET = "Is it wet?"

    assert parse_questions({"q": {"type": "noul", "instructions": Text.WET}})[0].instructions == "Is it wet?"


@pytest.mark.parametrize("bad", ["", "\ud800", 7, None, {"type": "box"}])
def test_a_bad_question_is_refused_every_time_beside_a_known_one(bad):
    for _ in range(2):
        with pytest.raises(InvalidRequestError) as caught:
            parse_questions({"good": "intent", "bad": bad})
        assert [problem["loc"] for problem in caught.value.problems] == [["questions", "bad"]]


def test_a_memo_never_holds_more_than_its_capacity():
    memo = Memo(100_000)
    for key in range(50):
        memo.add(key, "value", 10_000)
    memo.add("huge", "value", 100_001)
    assert memo.get(49) and not memo.get("huge") and sum(bool(memo.get(key)) for key in range(50)) < 10
