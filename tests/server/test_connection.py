"""The HTTP protocol, on a real socket, in front of an app that echoes the body."""

import asyncio

import pytest
import uvicorn

from sayso.server import connection
from tests.scripted import until

OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
SIZED = b"POST /a?b HTTP/1.1\r\nHost: sayso\r\n%sContent-Length: 5\r\n\r\nhello" % OFFER
CHUNKED = b"POST /a?b HTTP/1.1\r\n%sTransfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n" % OFFER


async def echo(scope, receive, send):
    body, message = b"", {"more_body": True}
    while message.get("more_body"):
        message = await receive()
        body += message.get("body", b"")
    await asyncio.sleep(1 if scope["path"] == "/slow" else 0)
    await send({"type": "http.response.start", "status": 200})
    await asyncio.sleep(0.05 if scope["path"] == "/pause" else 0)
    await send({"type": "http.response.body", "body": b"<%s?%s %s>" % (scope["raw_path"], scope["query_string"], body)})


@pytest.fixture
async def stream():
    config = uvicorn.Config(echo, port=0, http=connection.Connection, lifespan="off", log_config=None)
    config.timeout_keep_alive, server = 600, uvicorn.Server(config)
    running, writers = asyncio.create_task(server.serve()), []
    await until(lambda: server.started)

    async def connect():
        reader, writer = await asyncio.open_connection(*server.servers[0].sockets[0].getsockname())
        writers.append(writer)
        return reader, writer

    yield connect
    for writer in writers:
        writer.close()
    server.should_exit = True
    await running


@pytest.mark.parametrize("request_", [SIZED, CHUNKED], ids=["sized", "chunked"])
@pytest.mark.parametrize("size", [1, 1000], ids=["byte by byte", "at once"])
async def test_requests_that_offer_an_upgrade_keep_their_bodies(stream, request_, size):
    (reader, writer), sent = await stream(), request_ * 3
    for start in range(0, len(sent), size):
        writer.write(sent[start : start + size])
        await asyncio.sleep(0.001)
    for _ in range(3):
        assert (await reader.readuntil(b">")).endswith(b"</a?b hello>")


async def test_a_response_comes_in_one_piece_and_leave_to_continue_comes_at_once(stream):
    reader, writer = await stream()
    writer.write(b"POST /pause HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 5\r\n\r\n")
    assert await reader.read(1000) == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(b"hello")
    response = await reader.read(1000)
    assert response.startswith(b"HTTP/1.1 200") and b"</pause? hello>" in response
    writer.write(b"HEAD / HTTP/1.1\r\n\r\n")
    assert (await reader.read(1000)).startswith(b"HTTP/1.1 200")


async def test_a_request_for_a_tunnel_is_a_400(stream):
    reader, writer = await stream()
    writer.write(b"CONNECT sayso:80 HTTP/1.1\r\n\r\n")
    assert (await reader.read()).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("before", [b"", SIZED], ids=["first", "later"])
async def test_headers_that_trickle_in_for_ever_lose_their_connection(stream, monkeypatch, before):
    monkeypatch.setattr(connection, "HEADER_SECONDS", 0.5)
    reader, writer = await stream()
    if before:
        writer.write(before)
        await reader.readuntil(b"0\r\n\r\n")
    writer.write(b"GET / HTTP/1.1\r\nX-Slow: ")
    async with asyncio.timeout(60):
        while not (reader.at_eof() or writer.is_closing()):
            writer.write(b"a")
            await asyncio.sleep(0.05)


async def test_the_time_for_headers_does_not_limit_an_answer(stream, monkeypatch):
    monkeypatch.setattr(connection, "HEADER_SECONDS", 0.5)
    reader, writer = await stream()
    writer.write(b"GET /slow HTTP/1.1\r\n\r\n")
    assert (await reader.readuntil(b">")).endswith(b"</slow? >")
