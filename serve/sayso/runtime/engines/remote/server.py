"""What the engines over HTTP share: the connection, and the checks that a server runs the checkpoint."""

import asyncio
import json
import os
from collections.abc import Sequence
from typing import Any

import aiohttp

from sayso.errors import BadReplyError, EngineCrashError, EngineError, SettingsError, TooLongError, one_line
from sayso.runtime.checkpoint import Weights
from sayso.runtime.engines.base import Vocabulary

KEY_VARIABLE = "SAYSO_ENGINE_API_KEY"
CONNECT_SECONDS = 3
SHORT_SECONDS = 10
_MAX_REPLY = 64 * 2**20
# Up to this size, a thread would cost more than the parsing.
_SMALL = 256 * 2**10
_SENTENCE = "Order 4417 arrived broken, and the customer wants a refund."
_SAMPLED_TOKENS = 512


class Server:
    def __init__(self, url: str) -> None:
        self._url = url
        # Before the start ends, no prompt is a user's, so errors may quote the server's own words.
        self.is_started = False
        key = os.environ.get(KEY_VARIABLE, "").strip()
        self._session = aiohttp.ClientSession(
            # Servers close an idle connection after 5 s.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            headers={"authorization": f"Bearer {key}"} if key else None,
        )
        self._life = asyncio.create_task(asyncio.Event().wait())
        self._closing = asyncio.create_task(self._close_at_the_end())

    async def _close_at_the_end(self) -> None:
        async with self._session:
            await self._life

    def close(self) -> None:
        self._life.cancel()

    async def text(self, path: str) -> bytes:
        try:
            async with asyncio.timeout(SHORT_SECONDS):
                return await self._send("GET", path, None)
        except TimeoutError:
            raise EngineError(f"The engine's server did not answer {path} in {SHORT_SECONDS} s.") from None

    async def get(self, path: str) -> Any:
        return parse(await self.text(path))

    async def post(self, path: str, body: dict[str, Any]) -> Any:
        reply = await self._send("POST", path, body)
        return parse(reply) if len(reply) <= _SMALL else await asyncio.to_thread(parse, reply)

    async def _send(self, method: str, path: str, body: dict[str, Any] | None) -> bytes:
        reply = bytearray()
        try:
            async with self._session.request(method, self._url + path, json=body, allow_redirects=False) as response:
                async for part in response.content.iter_any():
                    reply += part
                    if len(reply) > _MAX_REPLY:
                        raise BadReplyError(f"The engine's reply is over {_MAX_REPLY // 2**20} MiB.")
        except (aiohttp.ClientError, TimeoutError) as error:
            # A client is not told the server's address.
            cause = type(error).__name__ if self.is_started else one_line(error)
            was_sent = isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientPayloadError)
            raise (EngineCrashError if was_sent else EngineError)(
                f"The engine's server cannot be reached ({cause})."
            ) from None
        if response.status == 200:
            return bytes(reply)
        if b"exceed_context_size_error" in reply:
            sizes = json.loads(reply)["error"]
            raise TooLongError(
                f"The prompt needs {sizes['n_prompt_tokens']} tokens, but the maximum context length of the engine's "
                f"server is {sizes['n_ctx']}. Shorten it."
            )
        said = "" if self.is_started else f": {' '.join(reply.decode(errors='replace').split())[:300]}"
        hint = f" Set {KEY_VARIABLE}." if response.status == 401 else ""
        raise EngineError(f"The engine's server answered {path} with {response.status}{said}.{hint}")


def parse(reply: bytes) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(value := dict(pairs)) < len(pairs):
            raise BadReplyError("The engine's reply has one key twice in an object.")
        return value

    try:
        return json.loads(reply, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError):
        raise BadReplyError("The engine's reply is not JSON.") from None


def choose(weights: Weights, bases: Sequence[str], adapters: Sequence[str], named: str | None) -> str:
    """Returns the checkpoint's name on the server. Naming a base says that the adapter is merged into it."""
    known = ", ".join([*bases, *adapters])
    if len(set(adapters)) < len(adapters):
        raise SettingsError(f"The server has {known}: two adapters with one name. Rename one of their files.")
    if named:
        if named not in (*bases, *adapters):
            raise SettingsError(f"Setting engine_model is {named}, but the server has {known}.")
        return named
    if weights.adapter and not adapters:
        raise SettingsError(
            f"This checkpoint is an adapter, and the server has loaded none. Load it there; or if {bases[0]} has it "
            "merged in, set engine_model to that name."
        )
    if len(candidates := adapters if weights.adapter else bases) > 1:
        raise SettingsError(f"The server has {known}. Set engine_model to the one that is this checkpoint.")
    return candidates[0]


async def check_tokenizer(server: Server, weights: Weights, tokenizer: Vocabulary, field: str, **more: Any) -> None:
    """Prompts are sent as ids, so the labels and a spread of other ids must mean the same text on the server.

    `field` is the server's name for a text, and `more` goes into both of its requests.
    """
    spread = range(0, weights.backbone.vocabulary, max(1, weights.backbone.vocabulary // _SAMPLED_TOKENS))
    # Servers differ in how they write control tokens, single bytes and spaces.
    words = [token for token in spread if (text := tokenizer.decode([token]).strip()).isascii() and text.isalnum()]
    sample = [*weights.labels, *words]
    tokens = (await server.post("/tokenize", {field: _SENTENCE, **more}))["tokens"]
    text = (await server.post("/detokenize", {"tokens": sample, **more}))[field]
    is_same = "".join(text.split()) == "".join(tokenizer.decode(sample).split())
    if not is_same or tokens != tokenizer.encode_trusted(_SENTENCE):
        raise EngineError(f"Its tokenizer is not that of {weights.backbone.source.name}. Does it run another model?")
