"""SmolVLM through a cluster of two replicas, asked by the official SDK."""

import json

import pytest
import typesafe_sdk

from tests import pictures, samples
from tests.commands import sayso, serving

pytestmark = pytest.mark.long

# Yes or no, since so small a model answers "B" to any choice.
QUESTIONS = {word: samples.noul(f"Is the shape {word}?") for word in ("red", "green", "blue", "a square", "a triangle")}


@pytest.fixture(scope="module")
def server(smolvlm):
    # One tile for each picture, where the default is seventeen.
    flags = ("--engine", "transformers", "--replicas", 2, "--image-args", '{"size": {"longest_edge": 512}}')
    with serving(smolvlm, *flags) as server:
        yield server


def test_pictures_are_told_apart_by_colour_and_by_shape(server):
    seen = {}
    with typesafe_sdk.TypeSafeClient(base_url=server.url, api_key="any", timeout=300) as client:
        for shape, colour in (("circle", "red"), ("square", "blue"), ("triangle", "green"), ("square", "red")):
            image = typesafe_sdk.Image(pictures.file(pictures.shape(shape, colour, (256, 256))))
            answers = client.system_one(state={"photo": image}, questions=QUESTIONS).answers
            assert [word for word in ("red", "green", "blue") if answers[word].noul > 0.5] == [colour]
            assert (answers["a square"].noul > 0.5) == (shape == "square")
            seen[shape] = answers["a triangle"].noul
    assert max(seen, key=seen.get) == "triangle"


def test_a_second_question_about_a_picture_finds_it_cached(server):
    asset = {"type": "image", "format": "png", "data_base64": pictures.encoded(pictures.shape(size=(300, 300)))}
    first, second = (
        server.ask(name, {"q": q}, assets={name: asset})
        for name, q in (("<a>", QUESTIONS["red"]), ("<b>", QUESTIONS["blue"]))
    )
    assert first.headers["x-sayso-replica"] == second.headers["x-sayso-replica"]
    assert int(first.headers["x-sayso-cached-tokens"]) == 0 < 64 < int(second.headers["x-sayso-cached-tokens"])


def test_ask_takes_an_image_file(server, tmp_path):
    pictures.shape("square", "blue", (256, 256)).save(file := tmp_path / "shape.jpg")
    request = json.dumps({"state": "", "questions": QUESTIONS})
    result = sayso("ask", "--url", server.url, "--image", file, "--json", stdin=request)
    assert json.loads(result.stdout)["answers"]["blue"]["noul"] > 0.8
