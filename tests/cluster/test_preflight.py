"""The socket on which `sayso serve --no-cluster` listens."""

import asyncio
import socket

import uvloop

from sayso_cluster.launch import preflight


def test_a_connection_sends_a_responses_body_without_waiting_for_its_headers_to_be_acknowledged():
    async def sends_at_once():
        accepted, listener = asyncio.Queue(), preflight.listen("127.0.0.1", 0)
        async with await asyncio.start_server(lambda _, writer: accepted.put_nowait(writer), sock=listener):
            with socket.create_connection(listener.getsockname()):
                writer = await accepted.get()
                found = writer.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
                writer.close()
        return found

    assert uvloop.run(sends_at_once())
