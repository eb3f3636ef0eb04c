"""The MCP tools, through the mcp package's own client and in one process."""

import asyncio
import json

import mcp
import pytest

from sayso import Decider
from sayso.server.mcp_server import server_for
from tests import samples
from tests.saved_questions import NEW_FIT, OLD_FIT, fits_text
from tests.scripted import until

# This state is text, though it looks like JSON.
STATE, QUESTIONS = '{"wet":true}', {"q": samples.choice(3)}
ARGUMENTS = {"decide": {"state": STATE}, "decide_many": {"states": [STATE, "A box."]}}


@pytest.fixture(scope="module")
def decider(llama):
    with Decider(llama, engine="transformers") as decider:
        yield decider


def agent(decider):
    async def ready():
        return decider

    return mcp.Client(server_for(ready))


@pytest.mark.parametrize(
    ("tool", "changes"),
    [
        ("decide", {"questions": json.dumps(QUESTIONS)}),
        *(("decide", {"images": images}) for images in (None, "null", "[]", "")),
        ("decide_many", {"questions": json.dumps(QUESTIONS), "states": json.dumps([STATE, "A box."]), "images": None}),
    ],
)
async def test_an_argument_may_come_as_json_text_or_as_null(decider, tool, changes):
    arguments = ARGUMENTS[tool] | {"questions": QUESTIONS}
    async with agent(decider) as client:
        plain, changed = [await client.call_tool(tool, each) for each in (arguments, arguments | changes)]
    assert not changed.is_error and changed.structured_content == plain.structured_content


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"questions": "Is it wet?"}, "questions: Not valid JSON"),
        ({"questions": '{"q": {"type": "noul"}, "q": {"type": "noul"}}'}, "questions: The key 'q' appears twice"),
        ({"questions": "[" * 10_000}, "questions: JSON may nest at most"),
        ({"questions": None}, "questions: Field required"),
        ({"images": '["README.md"]'}, "data:"),
    ],
)
async def test_an_argument_that_cannot_be_read_is_named(decider, changes, reason):
    async with agent(decider) as client:
        result = await client.call_tool("decide", {"state": STATE, "questions": QUESTIONS} | changes)
    assert result.is_error and reason in result.content[0].text


@pytest.mark.parametrize("tool", ARGUMENTS)
async def test_a_cancelled_call_has_its_work_dropped(decider, monkeypatch, tool):
    running = []

    async def run(job):
        running.append(job)
        try:
            await asyncio.Event().wait()
        finally:
            running.pop()

    monkeypatch.setattr(decider._replica.engine, "run", run)
    async with agent(decider) as client:
        call = asyncio.create_task(client.call_tool(tool, ARGUMENTS[tool] | {"questions": {"new": samples.noul()}}))
        await until(lambda: running)
        call.cancel()
        await until(lambda: not running)


async def test_an_agent_lists_the_saved_questions_and_asks_one_by_name(llama, open_checkpoint):
    with Decider(llama, calibration=fits_text(open_checkpoint(llama), NEW_FIT, OLD_FIT)) as decider:
        async with agent(decider) as client:
            [saved] = (await client.call_tool("list_questions", {})).structured_content["questions"]
            found = await client.call_tool("decide", {"state": STATE, "questions": {"q": saved["name"]}})
    answer = found.structured_content["answers"]["q"]
    assert (answer["x_fit_id"], answer["probabilities"].keys()) == (NEW_FIT.id, saved["criteria"].keys())
