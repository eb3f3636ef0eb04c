"""A pydantic model as the questions."""

import enum
import subprocess
import sys
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, conint, create_model, field_validator
from typing_extensions import TypeAliasType

from sayso import Decider, InvalidRequestError, SaysoError, TooLongError
from sayso.core.typed import questions_of, typed
from tests import samples
from tests.commands import ROOT
from tests.oracle import vector

STATE = "The box was wet."


class Early(BaseModel):
    team: "Team"


class Team(enum.Enum):
    BILLING = "billing"
    SHIPPING = "late parcels"


class Ticket(BaseModel):
    model_config = ConfigDict(strict=True)

    refund: bool = Field(description="Is a refund wanted?", alias="wantsRefund")
    team: Team = Field(description="Who takes it?")
    size: Literal["small", 2, None]
    urgency: int = Field(ge=1, lt=6, description="How urgent is it?")
    is_spam: bool = False


QUESTIONS = {
    "refund": samples.noul("Is a refund wanted?"),
    "team": {"type": "choice", "instructions": "Who takes it?", "criteria": {"billing": None, "late parcels": None}},
    "size": {"type": "choice", "criteria": dict.fromkeys(["small", "2", "None"])},
    "urgency": samples.score("12345"),
    "is_spam": samples.noul("is spam"),
}


@pytest.fixture(scope="module")
def decider(llama):
    with Decider(llama, engine="transformers") as decider:
        yield decider


async def test_each_field_is_asked_as_its_question_and_gets_its_likeliest_value(decider):
    values = {"team": list(Team), "size": ["small", 2, None], "urgency": [1, 2, 3, 4, 5]}
    states = [samples.words(5, seed) for seed in range(4)]
    for state, in_batch in zip(states, decider.decide_many(states, Ticket), strict=True):
        decision = decider.decide(state, Ticket)
        assert decision.answers == decider.decide(state, QUESTIONS).answers and type(decision.value) is Ticket
        for name, answer in decision.answers.items():
            p = vector(answer)
            assert getattr(decision.value, name) == values.get(name, [False, True])[p.index(max(p))]
        assert decision.value == in_batch.value == (await decider.adecide(state, Ticket)).value
    assert isinstance(decider.decide_many([samples.words(9000, 0)], Ticket)[0], TooLongError)


class Tagged(BaseModel):
    model_config = ConfigDict(strict=True)

    topics: list[Literal["wet", 2, "lost"]] = Field(description="What is wrong?")
    teams: set[Team]
    copied: frozenset[TypeAliasType("Teams", Team)]


def test_a_list_or_a_set_of_options_is_asked_as_a_set(decider):
    assert [(q.type, q.instructions, list(q.criteria)) for q in questions_of(Tagged).values()] == [
        ("set", "What is wrong?", ["wet", "2", "lost"]),
        ("set", "teams", ["billing", "late parcels"]),
        ("set", "copied", ["billing", "late parcels"]),
    ]
    decision = decider.decide(STATE, questions_of(Tagged))
    for name, chosen in {"topics": ["wet", "2"], "teams": ["late parcels"], "copied": []}.items():
        decision.answers[name].set[:] = chosen
    assert typed(Tagged, decision).value == Tagged(topics=["wet", 2], teams={Team.SHIPPING}, copied=frozenset())


@pytest.mark.parametrize(
    ("kind", "criteria"),
    [
        (conint(gt=-2, le=1), ["-1", "0", "1"]),
        (Annotated[int, Field(ge=5, le=30, multiple_of=10)], ["10", "20", "30"]),
        (Annotated[int, AfterValidator(abs), Field(ge=1, le=2)], ["1", "2"]),
        (TypeAliasType("Stars", Annotated[int, Field(ge=1, le=2)]), ["1", "2"]),
        (enum.IntEnum("Level", "low high"), {"low": None, "high": None}),
        (Literal[Team.BILLING, "other"], {"billing": None, "other": None}),
    ],
)
def test_other_ways_to_write_a_field(kind, criteria):
    assert questions_of(create_model("Form", field=(kind, ...)))["field"].criteria == criteria


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (str, "str cannot be a question"),
        (bool | None, "bool | None cannot be a question"),
        (list[str], "str cannot be a question"),
        (list[bool], "list[bool] cannot be a question"),
        (list[list[Team]], "cannot be a question"),
        (Ticket, "Ticket cannot be a question"),
        (enum.Flag("Rights", "read write"), "Rights cannot be a question"),
        (Annotated[int, Field(ge=0)], "An int needs both bounds"),
        (Annotated[int, Field(ge=0, le=10**30)], "A score has 2 to 10 levels"),
        (Literal[1, "1"], "written alike"),
        (enum.Enum("Empty", []), "1 to 255 options"),
    ],
)
def test_a_field_that_cannot_be_a_question_is_named(kind, reason):
    with pytest.raises(InvalidRequestError) as raised:
        questions_of(create_model("Form", fine=(bool, ...), wrong=(kind, ...)))
    assert str(raised.value).startswith("Form.wrong: ") and reason in str(raised.value)


class Rating(enum.StrEnum):
    """How good was it?"""

    GOOD = "good"
    """They would come again.

    Or they say so."""
    FAIR = "fair"
    BAD: str = "bad"
    """They complain."""


class Documented(enum.Enum):
    def __new__(cls, value, doc):
        member = object.__new__(cls)
        member._value_, member.__doc__ = value, doc
        return member

    LATE = "late", "It came after its day."
    LOST = "lost", None


GoodOrBad = Literal["good", "bad"]
RATINGS = {"good": "They would come again.\n\nOr they say so.", "fair": None, "bad": "They complain."}


def asked(**kinds):
    return questions_of(create_model("Form", **{name: (kind, ...) for name, kind in kinds.items()}))


@pytest.mark.parametrize(
    ("food", "table_service", "instructions"),
    [
        (GoodOrBad, GoodOrBad, ["food", "table service"]),
        (GoodOrBad, Literal["bad", "good"], ["food", "table service"]),
        (GoodOrBad, Literal["good", "bad", "unknown"], ["food", "table service"]),
        (GoodOrBad, Literal["Good", "Bad"], ["food", "table service"]),
        (Literal["good", "bad", "none"], Literal["good", "bad", "n/a"], ["food", "table service"]),
        (Literal["yes", "no", "unknown"], GoodOrBad, ["food", None]),
        (Rating, Rating, ["food: How good was it?", "table service: How good was it?"]),
        (*[Annotated[bool, Field(description="Fine?")]] * 2, ["food: Fine?", "table service: Fine?"]),
        (*[Annotated[int, Field(ge=1, le=5, description="Stars?")]] * 2, ["food: Stars?", "table service: Stars?"]),
        (Literal["Yes", "No"], Literal[1, 2, 3, None], ["food", "table service"]),
        # These were always told apart, and fits that users have made depend on their wording.
        (GoodOrBad, Annotated[GoodOrBad, Field(description="Polite?")], [None, "Polite?"]),
        (Literal["fish", "other"], Literal["waiter", "other"], [None, None]),
        (GoodOrBad, Literal["good"], [None, None]),
        (Team, enum.StrEnum("Plain", "fast slow"), [None, None]),
        (bool, bool, ["food", "table service"]),
    ],
)
def test_a_fields_name_is_added_only_where_its_question_would_not_say_what_is_asked(food, table_service, instructions):
    assert [each.instructions for each in asked(food=food, table_service=table_service).values()] == instructions


@pytest.mark.parametrize("kind", [Literal[True, False], Literal[False, True]])
def test_a_literal_of_both_booleans_is_asked_and_answered_as_a_bool(decider, kind):
    literal, plain = (decider.decide(STATE, create_model("Form", is_wet=(each, ...))) for each in (kind, bool))
    assert literal.answers == plain.answers and literal.value.is_wet is plain.value.is_wet


@pytest.mark.parametrize(
    ("kind", "instructions", "criteria"),
    [
        (Rating, "How good was it?", RATINGS),
        (Annotated[Rating, Field(description="Was it tasty?")], "Was it tasty?", RATINGS),
        (Literal[Rating.BAD, "other"], None, {"bad": "They complain.", "other": None}),
        (Documented, None, {"late": "It came after its day.", "lost": None}),
        (Literal[1, 0], "field", {"1": None, "0": None}),
    ],
)
def test_an_enums_docstrings_are_its_instructions_and_its_options_descriptions(kind, instructions, criteria):
    question = asked(field=kind)["field"]
    assert (question.instructions, question.criteria) == (instructions, criteria)


def test_the_docstrings_of_a_nested_enum_are_read_however_they_are_indented():
    class Size(enum.Enum):
        SMALL = 1
        """It fits
a letter box."""

    assert asked(size=Size)["size"].criteria == {"SMALL": "It fits\na letter box."}


def test_only_an_enum_whose_module_has_no_source_is_warned_of(caplog):
    asked(called=enum.Enum("Called", "a b"), typed_in=enum.Enum("TypedIn", "c d", module="a_notebook"))
    [warning] = caplog.messages
    assert "TypedIn" in warning


def test_a_fields_type_may_be_defined_after_its_model():
    assert list(questions_of(Early)["team"].criteria) == ["billing", "late parcels"]


def test_a_validator_that_refuses_the_answers_fails_only_its_state(decider):
    class Picky(BaseModel):
        late: bool

        @field_validator("late")
        @classmethod
        def _never(cls, _):
            raise ValueError("no answer will do")

    [error] = decider.decide_many([STATE], Picky)
    assert isinstance(error, SaysoError) and "late: Value error, no answer will do" in str(error)


@pytest.mark.long
def test_mypy_knows_the_values_type(tmp_path):
    program = """
from pydantic import BaseModel
from sayso import Client
from sayso import Decider
from sayso import Noul
class Ticket(BaseModel):
    late: bool
async def main(asked: Client | Decider) -> None:
    reveal_type(asked.decide("", Ticket).value)
    reveal_type((await asked.adecide("", Ticket)).value.late)
    reveal_type(asked.decide("", {"q": Noul()}))
"""
    (file := tmp_path / "program.py").write_text(program)
    done = subprocess.run([sys.executable, "-m", "mypy", file], cwd=ROOT, capture_output=True, text=True)
    revealed = [line.rpartition('"')[0].rpartition('"')[2].rpartition(".")[2] for line in done.stdout.splitlines()]
    assert (done.returncode, revealed[:3]) == (0, ["Ticket", "bool", "Decision"]), done.stdout
