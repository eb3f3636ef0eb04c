"""Each client in docs/clients.md gets the right answers from the README's model, with its real weights."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, WithJsonSchema

from examples.demo import MODEL
from tests import releases
from tests.commands import serving
from tests.e2e import javascript

pytestmark = pytest.mark.model

REFUND = "The customer wants a refund."
TOPICS, MOODS = ["damaged goods", "a forgotten password", "praise"], ["happy", "unhappy"]
# Each state, with whether it asks for a refund, its topic and its mood.
RIGHT = {
    "Order 4417 arrived broken. I want my money back.": (True, "damaged goods", "unhappy"),
    "I forgot my password, and I hate being locked out.": (False, "a forgotten password", "unhappy"),
    "Thank you, the lamp is lovely!": (False, "praise", "happy"),
}
PLAIN = {
    "refund": {"type": "noul", "instructions": REFUND},
    "topic": {"type": "choice", "instructions": "What is it about?", "criteria": dict.fromkeys(TOPICS)},
    "mood": {"type": "score", "instructions": "How does the customer feel?", "criteria": MOODS},
}
STRUCTURED = {
    "refund": {"type": "noul", "instructions": {"question": REFUND}},
    "topic": {
        "type": "choice",
        "instructions": ["Route the ticket.", "Pick one topic."],
        "criteria": {
            "damaged goods": {"what": "Broken items", "not_for": "Passwords or thanks"},
            "a forgotten password": {"what": "Logging in", "not_for": "Broken items or thanks"},
            "praise": {"what": "Thanks", "not_for": "Broken items or passwords"},
        },
    },
    "mood": {"type": "score", "instructions": {"scale": "mood"}, "criteria": [{"label": mood} for mood in MOODS]},
}
either_wording = pytest.mark.parametrize("questions", [PLAIN, STRUCTURED], ids=["plain", "structured"])


@pytest.fixture(scope="module")
def server():
    with serving(releases.download(MODEL), "--no-cluster") as server:
        yield server


@pytest.fixture(autouse=True)
def variables(server, monkeypatch):
    for name in ("TYPESAFE_BASE_URL", "TYPESAFE_API_BASE", "SYSTEM_ONE_BASE_URL"):
        monkeypatch.setenv(name, server.url)
    monkeypatch.setenv("TYPESAFE_API_KEY", "any")
    # Or LiteLLM would download its list of prices.
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")


def verdicts(answers):
    refund, topic, mood = (each if isinstance(each, dict) else each.model_dump() for each in map(answers.get, PLAIN))
    return refund["noul"] > 0.5, topic["choice"], MOODS[round(mood["score"])]


def assert_right(ask):
    assert {state: verdicts(ask(state)) for state in RIGHT} == RIGHT


@either_wording
def test_the_python_sdk(questions):
    import typesafe_sdk as sdk

    with sdk.TypeSafeClient(timeout=120) as client:
        assert_right(lambda state: client.system_one(state=state, questions=questions).answers)


@javascript.needs_node
def test_the_javascript_sdk(server, tmp_path):
    folder = javascript.install(tmp_path)
    assert_right(lambda state: javascript.ask(folder, server, state, STRUCTURED)["response"]["answers"])


@either_wording
def test_langchain(questions):
    import langchain_typesafe as langchain

    kinds = {"noul": langchain.Noul, "choice": langchain.Choice, "score": langchain.Score}
    asked = {name: kinds[question["type"]](**question) for name, question in questions.items()}
    assert_right(lambda state: langchain.TypeSafeClassifier().invoke({"state": state, "questions": asked}).answers)


@either_wording
@pytest.mark.parametrize("model", ["typesafe/jev-latest", "openrouter/~typesafe/jev-latest"])
def test_litellm_and_openrouter(server, questions, model):
    import litellm

    where = {"api_base": f"{server.url}/api", "api_key": "any"} if model.startswith("openrouter") else {}
    assert_right(lambda state: litellm.systemone(model=model, state=state, questions=questions, **where).answers)


@either_wording
def test_perplexitys_route(server, questions):
    assert_right(lambda state: server.post("/v1/decisions", state=state, questions=questions).json()["answers"])


def test_the_openai_client(server):
    import openai

    questions = [
        {"type": "predicate", "instructions": REFUND},
        {"type": "choice", "instructions": "What is it about?", "choices": [{"value": topic} for topic in TOPICS]},
        {"type": "score", "instructions": "How does the customer feel?", "levels": [{"label": m} for m in MOODS]},
    ]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="any") as client:
        for state, right in RIGHT.items():
            refund, topic, mood = client.decisions.create(model="gpt-6-luna", input=state, questions=questions).answers
            assert (refund.probability > 0.5, topic.choice, MOODS[round(mood.score)]) == right


def test_a_client_of_decide(server):
    for state, (refund, topic, _) in RIGHT.items():
        noul = server.post("/v1/decide", kind="noul", state=state, question=REFUND).json()
        choice = server.post("/v1/decide", kind="choice", state=state, question="What is it?", options=TOPICS).json()
        assert (noul["choice"], choice["choice"]) == (json.dumps(refund), topic)


class Statements(BaseModel):
    """Triage a support ticket, and decide whether the customer wants a refund."""

    refund: bool = Field(description=REFUND)
    topic: Literal[*TOPICS] = Field(description="What is it about?")
    mood: Literal[*MOODS] = Field(description="How does the customer feel?")


class Asks(Statements):
    """Triage a support ticket."""

    refund: bool = Field(description="Does the customer want money back?")


class Names(BaseModel):
    """Triage a support ticket."""

    refund: bool
    topic: Literal[*TOPICS]
    mood: Literal[*MOODS]


class Nested(BaseModel):
    ticket: Statements = Field(description="The customer's message.")


@pytest.mark.parametrize("output", [Statements, Asks, Names, Nested])
@pytest.mark.parametrize("instructions", [None, "You work at the help desk of a shop."])
async def test_pydantic_ai(output, instructions):
    from pydantic_ai import Agent

    agent = Agent("system-one:jev-latest", output_type=output, instructions=instructions)
    for state, right in RIGHT.items():
        found = (await agent.run(state)).output.model_dump()
        assert tuple(found.get("ticket", found).values()) == right


async def test_pydantic_ai_with_the_claim_in_a_docstring():
    from pydantic_ai import Agent

    class Refund(BaseModel):
        """The customer wants a refund."""

        answer: bool

    for state, (refund, _, _) in RIGHT.items():
        assert (await Agent("system-one:jev-latest", output_type=Refund).run(state)).output.answer == refund


async def test_pydantic_ai_with_a_description_of_yes_and_of_no():
    from pydantic_ai import Agent

    sides = [{"const": True, "description": REFUND}, {"const": False, "description": "It is about something else."}]

    class Ticket(BaseModel):
        refund: Annotated[bool, WithJsonSchema({"anyOf": sides})] = Field(description="Is a refund wanted?")

    for state, (refund, _, _) in RIGHT.items():
        assert (await Agent("system-one:jev-latest", output_type=Ticket).run(state)).output.refund == refund


async def test_pydantic_ai_fills_a_list_with_the_options_that_apply():
    from pydantic_ai import Agent

    class Tags(BaseModel):
        """Tag a support ticket."""

        described: list[Literal[*TOPICS]] = Field(description="Which topics does it raise?")
        topics: list[Literal[*TOPICS]]

    for state, (_, topic, _) in RIGHT.items():
        output = (await Agent("system-one:jev-latest", output_type=Tags).run(state)).output
        assert output == Tags(described=[topic], topics=[topic])
