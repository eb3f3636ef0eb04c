"""The three ways of sending an image, on a pplx-layout release."""

import gzip
import json
import threading

import httpx
import pytest

from sayso.core import images
from tests import pictures, samples
from tests.oracle import FLOAT32, assert_agrees

PICTURE = pictures.shape()
PNG = pictures.file(PICTURE)
QUESTIONS = {"q": samples.choice(4)}
ASSET = {"type": "image", "format": "png", "data_base64": pictures.encoded(PNG)}


@pytest.fixture
def checkpoint(checkpoint_of):
    return checkpoint_of("pplx")


def multipart(parts, **fields):
    body = json.dumps({"state": "See <a>.", "questions": QUESTIONS, **fields})
    request = httpx.Request("POST", "http://sayso", files=[("request", body), *parts.items()])
    return {"content": request.read(), "headers": {"content-type": request.headers["content-type"]}}


async def test_all_three_ways_match_the_oracle(ask, client, oracle_of):
    sent = multipart({"asset-0": PNG}, assets={"<a>": {"type": "image", "part": "asset-0"}})
    zipped = {"content": gzip.compress(sent["content"]), "headers": sent["headers"] | {"content-encoding": "gzip"}}
    responses = [
        await client.post("/v1/systemone", **sent),
        await client.post("/v1/systemone", **zipped),
        await ask(QUESTIONS, "See img1.", assets={"img1": ASSET}),
        await ask(QUESTIONS, "See [image 1].", images=[pictures.data_url(PNG)]),
    ]
    expected = oracle_of("pplx").probabilities("See [image 1].", QUESTIONS["q"], [PICTURE])
    for response in responses:
        assert_agrees(response.json()["answers"]["q"], expected, FLOAT32)


async def test_an_answer_echoes_placeholders_as_they_were_sent(ask):
    questions = {"which": {"type": "choice", "criteria": {"<a>": None, "b": None}}, "how": samples.score(["<a>", "b"])}
    answers = (await ask(questions, assets={"<a>": ASSET})).json()["answers"]
    assert (list(answers["which"]["probabilities"]), answers["how"]["legend"]) == (["<a>", "b"], {"0": "<a>", "1": "b"})


async def test_an_image_is_decoded_once_and_off_the_event_loop(ask, monkeypatch):
    threads, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda image: threads.append(threading.current_thread()) or decode(image))
    assert (await ask(samples.short_questions(8, 0), "<a> and <a>", assets={"<a>": ASSET})).status_code == 200
    assert len(threads) == 1 and threads != [threading.current_thread()]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"images": [pictures.data_url(PNG)] * 17}, "17 images, and the limit is 16"),
        ({"images": [pictures.data_url(PNG[:200])]}, "images[0] is corrupt"),
        ({"images": [pictures.data_url(b"text")]}, "not a PNG, JPEG, WebP or GIF"),
        ({"images": ["data:image/png;base64,!"]}, "not valid base64"),
        ({"images": ["/etc/hostname"]}, "should be a data URL"),
        ({"assets": {"a": {"type": "image"}}}, "needs data_base64"),
        ({"assets": {"a": {"part": "asset-0"}}}, "a part that the request does not have"),
        ({"assets": {"a": ASSET}, "state": "a" * 10_001}, "over 10,000 times"),
    ],
)
async def test_a_bad_image_is_a_400_that_says_why(ask, fields, reason):
    response = await ask(QUESTIONS, **fields)
    assert response.status_code == 400 and reason in response.json()["detail"]["message"]


async def test_a_part_that_no_asset_names_is_not_dropped(client):
    response = await client.post("/v1/systemone", **multipart({"asset-0": PNG}))
    assert response.status_code == 400 and "'asset-0'" in response.text


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda body: body[:-50], "cut short"),
        (lambda body: body.replace(b"Content-Disposition:", b"Content Disposition"), "cannot be read"),
        (lambda body: body.replace(b'name="request"', b'name="other"'), "a part named request"),
        (lambda body: body.replace(b'name="asset-0"', b'name="request"'), "a name of its own"),
    ],
)
async def test_a_broken_multipart_body_is_a_422(client, change, reason):
    sent = multipart({"asset-0": PNG})
    response = await client.post("/v1/systemone", content=change(sent["content"]), headers=sent["headers"])
    assert response.status_code == 422 and reason in response.text
