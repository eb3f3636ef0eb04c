import asyncio
import gc
import gzip
import json
import weakref

import pytest

from sayso.server.body import reading as body
from sayso.server.body.reading import MAX_BODY, zstd
from tests.scripted import until

BODY = json.dumps({"state": "A box.", "questions": {"q": {"type": "noul"}}}).encode()
COMPRESSORS = {"gzip": gzip.compress, "x-gzip": gzip.compress, "zstd": zstd.compress}


@pytest.fixture
def post(client):
    def post(content, encoding="identity", content_type="application/json"):
        headers = {"content-encoding": encoding, "content-type": content_type}
        return client.post("/v1/systemone", content=content, headers=headers)

    return post


def with_state(state):
    return BODY.replace(b'"A box."', state)


@pytest.mark.parametrize("encoding", COMPRESSORS)
async def test_a_compressed_body_gets_the_same_answer_in_one_frame_or_two(post, encoding):
    compress, expected = COMPRESSORS[encoding], (await post(BODY)).json()
    assert (await post(compress(BODY), encoding)).json() == expected
    assert (await post(compress(BODY[:9]) + compress(BODY[9:]), encoding)).json() == expected


@pytest.mark.parametrize("encoding", COMPRESSORS)
async def test_a_damaged_compressed_body_is_the_clients_error(post, encoding):
    whole = COMPRESSORS[encoding](BODY)
    for content in (whole[:-3], whole + b"junk", BODY, b""):
        response = await post(content, encoding)
        assert (response.status_code, response.json()["detail"][0]["type"]) == (422, "encoding_invalid")


@pytest.mark.parametrize("encoding", ["identity", "gzip", "zstd"])
async def test_the_size_limit_holds_before_and_after_decoding(post, encoding):
    compress = COMPRESSORS.get(encoding, bytes)
    assert (await post(compress(BODY.ljust(MAX_BODY)), encoding)).status_code == 200
    assert (await post(compress(BODY.ljust(MAX_BODY + 1)), encoding)).status_code == 413


async def test_a_body_of_undeclared_length_is_refused_as_soon_as_it_is_too_large(post):
    sent = []

    async def stream():
        for _ in range(100):
            sent.append(1)
            yield b" " * 2**20

    assert (await post(stream())).status_code == 413
    assert len(sent) == 33


async def test_an_unknown_encoding_is_a_415(post):
    assert (await post(BODY, "br")).status_code == 415


async def test_a_byte_order_mark_and_curls_default_content_type_are_read(post):
    assert (await post(b"\xef\xbb\xbf" + BODY, content_type="application/x-www-form-urlencoded")).status_code == 200


REFUSED = {
    "empty": (b"", "line 1, column 1"),
    "cut short": (BODY[:-1], "Not valid JSON"),
    "not an object": (b"[]", "should be an object"),
    "not UTF-8": (with_state(b'"\xff"'), "not UTF-8"),
    "NaN": (with_state(b"[NaN]"), "NaN is not a number"),
    "overflow": (with_state(b"[1e999]"), "finite numbers"),
    "a huge integer": (with_state(b"[" + b"9" * 5000 + b"]"), "too many digits"),
    "a lone surrogate": (with_state(rb'"\ud800"'), "valid Unicode"),
    "a lone surrogate in JSON": (with_state(rb'{"\ud800": 1}'), "valid Unicode"),
    "a lone surrogate in a name": (BODY.replace(b'"q"', rb'"\ud800"'), "valid Unicode"),
    "a repeated key": (with_state(b'{"a": 1, "a": 2}'), "'a' appears twice"),
    "65 levels": (with_state(b"[" * 64 + b"]" * 64), "64 levels"),
    "100,000 levels": (with_state(b"[" * 100_000), "64 levels"),
}


@pytest.mark.parametrize(("content", "reason"), REFUSED.values(), ids=REFUSED)
async def test_a_body_that_cannot_be_read_whole_is_a_422(post, content, reason):
    response = await post(content)
    assert response.status_code == 422
    assert reason in response.json()["detail"][0]["msg"]


async def test_64_levels_are_read(post):
    assert (await post(with_state(b"[" * 63 + b"]" * 63))).status_code == 200


async def never_ending(first):
    yield first
    await asyncio.Event().wait()


async def test_a_body_that_does_not_arrive_is_a_408(post, monkeypatch):
    monkeypatch.setattr(body, "BODY_SECONDS", 0.01)
    assert (await post(never_ending(b"{"))).status_code == 408


async def test_bodies_in_flight_are_bounded_and_large_ones_leave_room_for_small_ones(post, client, monkeypatch):
    monkeypatch.setattr(body, "MAX_HELD", 2**24)
    held = asyncio.create_task(post(never_ending(b" " * 3_000_000)))
    await until(lambda: client._transport.app.state.bodies.held)
    assert [(await post(content)).status_code for content in (BODY.ljust(1_000_000), BODY)] == [529, 200]
    held.cancel()
    await asyncio.wait([held])
    assert (await post(BODY.ljust(3_000_000))).status_code == 200


async def test_a_body_for_which_there_is_no_room_is_refused_before_any_of_it_is_read(client):
    read = []

    async def stream(index):
        read.append(index)
        yield b" "
        await asyncio.Event().wait()

    headers = {"content-length": str(30_000_000)}
    posts = [asyncio.create_task(client.post("/v1/systemone", content=stream(i), headers=headers)) for i in range(30)]
    await until(lambda: sum(post.done() for post in posts) + len(read) == 30)
    assert len(read) == 3 and {post.result().status_code for post in posts if post.done()} == {529}
    for post in posts:
        post.cancel()
    await asyncio.wait(posts)
    assert client._transport.app.state.bodies.held == 0


async def test_the_costliest_body_within_the_limits_is_read_by_an_idle_gateway(post):
    content = BODY[:-1] + ', "trace": ["\N{GRINNING FACE}"'.encode() + b",0" * (body.MAX_VALUES - 10) + b"]}"
    assert (await post(content.ljust(MAX_BODY))).status_code == 200


async def test_millions_of_small_values_are_refused_before_they_are_parsed(post):
    assert (await post(with_state(b"[" + b"[]," * body.MAX_VALUES))).status_code == 413


async def test_a_refused_state_is_freed_without_waiting_for_the_garbage_collector(client, backend, monkeypatch):
    decide, seen, long = backend.decide, weakref.WeakValueDictionary(), "wet box " * 9000

    def watched(requests, seconds):
        seen["request"] = requests[0]
        return decide(requests, seconds)

    monkeypatch.setattr(backend, "decide", watched)
    gc.disable()
    try:
        for route, states in (("systemone", {"state": long}), ("systemone/batch", {"states": [long, "A box."]})):
            response = await client.post(f"/v1/{route}", json=states | {"questions": {"q": {"type": "noul"}}})
            assert "max_tokens_exceeded" in response.text
            await until(lambda: not seen)
    finally:
        gc.enable()
