"""SmolVLM through a cluster of two replicas, asked by the official SDK."""

import json

import pytest
import typesafe_sdk

from tests import pictures
from tests.commands import sayso, serving


def choice(instructions, *names):
    return {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(names)}


COLOUR = choice("What colour is the shape in the image?", "red", "green", "blue")
SHAPE = choice("What shape is in the image?", "circle", "square", "triangle")


@pytest.fixture(scope="module")
def server(smolvlm):
    # One tile for each picture, where the default is seventeen.
    flags = ("--engine", "transformers", "--replicas", 2, "--image-args", '{"size": {"longest_edge": 512}}')
    with serving(smolvlm, *flags) as server:
        yield server


@pytest.mark.parametrize(("shape", "colour"), [("circle", "red"), ("square", "blue"), ("triangle", "green")])
def test_pictures_are_told_apart(server, shape, colour):
    image = typesafe_sdk.Image(pictures.file(pictures.shape(shape, colour, (256, 256))))
    with typesafe_sdk.TypeSafeClient(base_url=server.url, api_key="any", timeout=300) as client:
        answers = client.system_one(state={"photo": image}, questions={"shape": SHAPE, "colour": COLOUR}).answers
    assert (answers["shape"].choice, answers["colour"].choice) == (shape, colour)


def test_a_second_question_about_a_picture_finds_it_cached(server):
    asset = {"type": "image", "format": "png", "data_base64": pictures.encoded(pictures.shape(size=(300, 300)))}
    first, second = (server.ask(name, {"q": q}, assets={name: asset}) for name, q in (("<a>", SHAPE), ("<b>", COLOUR)))
    assert first.headers["x-sayso-replica"] == second.headers["x-sayso-replica"]
    assert int(first.headers["x-sayso-cached-tokens"]) == 0 < 64 < int(second.headers["x-sayso-cached-tokens"])


def test_ask_takes_an_image_file(server, tmp_path):
    pictures.shape("square", "blue", (256, 256)).save(file := tmp_path / "shape.jpg")
    request = json.dumps({"state": "", "questions": {"colour": COLOUR}})
    result = sayso("ask", "--url", server.url, "--image", file, "--json", stdin=request)
    assert json.loads(result.stdout)["answers"]["colour"]["choice"] == "blue"
