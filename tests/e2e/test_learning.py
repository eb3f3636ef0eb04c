"""Learning from a running server, and serving 20 MB of heads from it to other people's clients."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from sayso import Decider
from tests import samples
from tests.commands import assert_fails_in_one_line, environment, program, sayso, serving
from tests.fitting.parts import QUESTIONS, file_for, fit_for, wide, write_suite
from tests.tickets import invoke

KEY = "a-key"
STATE = "My card was charged twice. This is an emergency!"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, minilm, open_checkpoint):
    write_suite(folder := tmp_path_factory.mktemp("learning"))
    fits = (fit_for(f"wide {count}", wide(count), 384) for count in range(4092, 4097))
    (folder / "fits.json").write_text(file_for(open_checkpoint(minilm), *fits))
    invoke(f"learn {folder}/suite --model {minilm} --max-error 0.05 -o {folder}/fits.json")
    assert (folder / "fits.json").stat().st_size > 20e6
    return folder


@pytest.fixture(scope="module", params=["--no-cluster", pytest.param("--cluster", marks=pytest.mark.long)])
def server(request, folder, minilm):
    flags = ("--calibration", "fits.json", "--features-route", request.param)
    with serving(minilm, *flags, cwd=folder, SAYSO_API_KEYS=KEY) as server:
        server.key = KEY
        yield server


def test_learning_from_a_server_gives_the_fits_that_a_local_model_gives(server, folder, minilm):
    done = sayso("learn", folder / "suite", "--url", server.url, "-o", folder / "remote.json", TYPESAFE_API_KEY=KEY)
    assert done.returncode == 0, done.stderr
    with Decider(minilm, calibration=str(folder / "remote.json")) as decider:
        remote = decider.decide(STATE, QUESTIONS).answers["team"]
    local = server.ask(STATE, QUESTIONS).json()["answers"]["team"]
    assert remote.choice == "billing" and remote.probabilities == pytest.approx(local["probabilities"], abs=0.01)


def test_features_need_the_key_and_the_route_does_not_start_without_keys(server, minilm):
    assert httpx.post(f"{server.url}/v1/features", json={"state": STATE}, trust_env=False).status_code == 401
    assert len(server.post("/v1/features", state=STATE).json()["features"]) == 384
    assert_fails_in_one_line(sayso("serve", minilm, "--features-route"), "features_route needs keys")


def test_a_learned_choice_has_4096_options_and_another_keeps_its_422(server, folder):
    assert len(server.ask(STATE, {"q": wide(4096)}).json()["answers"]["q"]["probabilities"]) == 4096
    assert server.ask(STATE, {"team": wide(256)}).status_code == 422
    assert server.post("/v1/systemone/batch", states=[STATE], questions={"q": wide(256)}).status_code == 422
    asked = {"type": "choice", "instructions": "Which?", "choices": [{"value": f"{at}"} for at in range(256)]}
    refused = server.post("/v1/decisions", input=STATE, questions=[asked]).json()["error"]
    assert refused["param"] == "questions.0.choice.choices"
    refused = server.post("/v1/decide", kind="choice", question="Which?", options=list(wide(256)["criteria"])).json()
    assert refused["detail"].startswith("A choice needs 2 to 255 options")
    assert "sayso learn" in server.ask(STATE, {"q": samples.noul()}).json()["detail"]["message"]
    digest = server.get("/v1/models").json()["models"][0]["x_provenance"]["calibration_file_sha256"]
    assert digest == hashlib.sha256((folder / "fits.json").read_bytes()).hexdigest()


def test_the_python_sdks_parse_every_answer_and_each_dialect_says_whether_to_act(server):
    import openai
    import typesafe_sdk as sdk

    with sdk.TypeSafeClient(base_url=server.url, api_key=KEY) as client:
        answers = client.system_one(state=STATE, questions=QUESTIONS).answers
    assert (answers["team"].choice, answers["money"].noul > 0.5, answers["urgency"].score > 0.5) == ("billing", 1, 1)
    expected = server.ask(STATE, QUESTIONS).json()["answers"]["money"]
    assert expected.keys() - {"x_refer"} == {"type", "noul", "x_fit", "x_fit_id", "x_act"}
    text = QUESTIONS["money"]["instructions"]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, _strict_response_validation=True) as client:
        asked = [{"type": "predicate", "instructions": text}]
        [answer] = client.decisions.create(model="gpt-6-luna", input=STATE, questions=asked).answers
    decided = server.post("/v1/decide", kind="noul", state=STATE, question=text).json()
    assert (answer.x_fit, answer.x_act) == (decided["x_fit"], decided["x_act"]) == ("learned:money", expected["x_act"])


def test_the_javascript_sdk_parses_every_answer(server, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("js"), tmp_path / "js")
    install = [program("npm"), "install", "--silent", "--no-audit", "--no-fund", "--ignore-scripts"]
    subprocess.run(install, cwd=folder, check=True)
    printed = subprocess.check_output(
        ["node", "ask.js"],
        cwd=folder,
        env=environment(TYPESAFE_BASE_URL=server.url, TYPESAFE_API_KEY=KEY),
        input=json.dumps({"state": STATE, "questions": QUESTIONS}).encode(),
    )
    assert json.loads(printed)["response"]["answers"] == server.ask(STATE, QUESTIONS).json()["answers"]
