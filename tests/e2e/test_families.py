"""Each of the families beyond the first ones, through the cluster and through the server without Ray."""

import pytest

from sayso import Decider
from tests import makers, samples, templates
from tests.commands import serving
from tests.oracle import FLOAT32, assert_agrees, vector

QUESTIONS = {"team": samples.choice(5), "late": samples.noul(), "urgency": samples.score()}
NAMES = ["nli-bert", "laya-small", "kev", "clef", "decider-images", "lora", "template"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param(name, flags, marks=[] if (name, flags) == ("laya-small", ["--no-cluster"]) else pytest.mark.long)
        for name in NAMES
        for flags in (["--no-cluster"], [])
    ],
    ids=str,
)
def test_a_server_gives_the_makers_answers(release_of, llama, tmp_path, name, flags):
    if name == "template":
        # Its oracle needs a process of its own, and tests/runtime/engines holds the library to that.
        with Decider(folder := templates.release(tmp_path, llama, templates.JOINT), engine="transformers") as decider:
            expected = list(map(vector, decider.decide("A wet box.", QUESTIONS).answers.values()))
    else:
        expected = makers.ORACLES[name.partition("-")[0]](folder := release_of(name)).answers("A wet box.", QUESTIONS)
    with serving(folder, "--engine", "transformers", *flags) as server:
        alone = server.ask("A wet box.", QUESTIONS).json()
        _, in_a_batch = server.post("/v1/systemone/batch", states=["Late.", "A wet box."], questions=QUESTIONS).json()[
            "results"
        ]
        too_long = server.ask("box " * 9000, QUESTIONS)
    assert too_long.status_code == 400 and "maximum context length" in too_long.text
    for reply in (alone, in_a_batch):
        for answer, probabilities in zip(reply["answers"].values(), expected, strict=True):
            assert_agrees(answer, probabilities, FLOAT32)
