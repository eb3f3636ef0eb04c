"""The job that Sayso is for: two vLLM replicas route real requests among CLINC150's intents, for the official SDK."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import typesafe_sdk

from tests.commands import serving
from tests.oracle import BFLOAT16, FLOAT32, assert_agrees

CLINC150 = Path(__file__).parent / "clinc150" / "sample.jsonl"
ROWS = 12

pytestmark = [pytest.mark.vllm, pytest.mark.long]


@pytest.mark.parametrize(
    ("release", "dtype", "bounds"), [("jade_hybrid", "bfloat16", BFLOAT16), ("smol", "float32", FLOAT32)]
)
def test_choices_among_150_intents_match_the_oracle(request, oracle_for, release, dtype, bounds):
    rows = [json.loads(line) for line in CLINC150.read_text().splitlines()]
    intents = dict.fromkeys(sorted({row["label"] for row in rows}))
    question = {"type": "choice", "instructions": "What does the user want?", "criteria": intents}
    states = [row["text"] for row in random.Random(0).sample(rows, ROWS)]
    folder = request.getfixturevalue(release)
    with (
        serving(folder, "--engine", "vllm", "--replicas", 2, "--dtype", dtype, "--cache-gib", 1) as server,
        typesafe_sdk.TypeSafeClient(base_url=server.url, api_key="any", timeout=300) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        responses = list(pool.map(lambda state: client.system_one(state=state, questions={"q": question}), states))

    assert len({response.raw_http_response.headers["x-sayso-replica"] for response in responses}) == 2
    for state, response in zip(states, responses, strict=True):
        answer, expected = response.answers["q"], oracle_for(folder).probabilities(state, question)
        assert list(answer.probabilities) == list(intents) and len(intents) == 150
        assert_agrees(answer, expected, bounds)
