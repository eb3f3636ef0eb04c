"""A vLLM server that someone already runs, asked through `/v1/completions`."""

import dataclasses
import logging
from contextlib import suppress
from typing import Self

from packaging.version import InvalidVersion, Version
from prometheus_client.parser import text_string_to_metric_families

from sayso.errors import EngineError, SettingsError
from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.adapter import ELSEWHERE
from sayso.runtime.checkpoint.backbone import HEAD
from sayso.runtime.engines.base import Output, Vocabulary
from sayso.runtime.engines.remote import server as remote
from sayso.runtime.engines.remote.replies import read_vllm
from sayso.runtime.engines.replies import logprob
from sayso.runtime.engines.vllm import vllm_args
from sayso.runtime.engines.vllm.block_cache import BlockCacheEngine
from sayso.runtime.prompts import Prompt

# Whatever the server's own defaults are, nothing may change the logits.
_ONE_TOKEN = {
    "max_tokens": 1,
    "temperature": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logprobs": 1,
    "add_special_tokens": False,
    "return_tokens_as_token_ids": True,
}
# For a server that hides its metrics. A prefix request that was not needed costs little.
_ASSUMED_CACHE = {"block_size": "16", "num_gpu_blocks": "4096"}
_HEAD_FLAG = "--enable-lora-embedding-modules"


class VllmHttpEngine(BlockCacheEngine):
    name = "vllm-http"

    def __init__(self, server: remote.Server, model: str, weights: Weights, cache: dict[str, str]) -> None:
        block_size, unit = int(cache["block_size"]), cache.get("prefix_match_unit", "None")
        resumes = weights.backbone.hybrid and cache.get("enable_prefix_caching") != "False"
        unit_size = (int(unit) if unit.isdecimal() else block_size) if resumes else None
        super().__init__(vllm_args.MAX_LABELS, unit_size, block_size, int(cache["num_gpu_blocks"]))
        self._server, self._model, self._vocabulary = server, model, weights.backbone.vocabulary
        if unit_size and unit_size < block_size:
            logging.getLogger("sayso").warning(
                "The vLLM server has --prefix-match-unit, which can crash it on a GPU. Start it without that flag."
            )

    @classmethod
    async def connect(
        cls, server: remote.Server, weights: Weights, tokenizer: Vocabulary, named: str | None
    ) -> tuple[Self, Weights]:
        if weights.backbone.bare:
            raise SettingsError("A vLLM server gives no logprobs for a readout checkpoint. Use the vllm engine.")
        cards = (await server.get("/v1/models"))["data"]
        bases = [card for card in cards if not card.get("parent")]
        adapters = [card["id"] for card in cards if card.get("parent")]
        # Several names of one base are the same model.
        model = remote.choose(weights, [card["id"] for card in (bases if named else bases[:1])], adapters, named)
        await remote.check_tokenizer(server, weights, tokenizer, "prompt", model=model, add_special_tokens=False)
        limit = min(weights.context_limit, bases[0].get("max_model_len") or weights.context_limit)
        if (lora := weights.adapter) and model in adapters and (lora is ELSEWHERE or HEAD in lora.layers):
            await _check_head_is_applied(server, model, weights.labels[0])
        engine = cls(server, model, weights, await _cache_config(server))
        return engine, dataclasses.replace(weights, context_limit=limit)

    async def complete(self, prompt: Prompt, *, keep: int = 0) -> Output:
        request = _ONE_TOKEN | {"model": self._model, "prompt": prompt.tokens, "logprob_token_ids": prompt.labels}
        if prompt.prefix.salt:
            request["cache_salt"] = prompt.prefix.salt
        body = await self._server.post("/v1/completions", request)
        logprobs, cached = read_vllm(body, self._vocabulary, len(prompt))
        # The start has the first reply, so this is said once.
        if cached is None and not self.progress:
            logging.getLogger("sayso").warning(
                "The vLLM server does not report cached tokens, so all count as computed. "
                "Start it with --enable-prompt-tokens-details."
            )
        self.record_request(prompt, cached or 0)
        found = [logprob(logprobs.get(label), label) for label in prompt.labels]
        return Output(found, computed_tokens=len(prompt) - (cached or 0))

    async def check(self) -> None:
        await self._server.text("/health")

    def close(self) -> None:
        self._server.close()


def _always_applies_the_head(version: Version) -> bool:
    """From 0.35 on, a server leaves an adapter's lm_head out unless it is told otherwise."""
    if version.is_devrelease:
        # A build from source is 0.34.1.devN on the way to 0.35, and 0.1.devN if it does not know its version.
        return (0, 2) <= version.release <= (0, 34, 0)
    return version.release < (0, 35)


async def _check_head_is_applied(server: remote.Server, model: str, token: int) -> None:
    """Refuses a server that would answer without the adapter's lm_head, which is the decision head.

    No route tells that setting. But a server that has it refuses prompt_logprobs, and says why.
    """
    try:
        version = Version((await server.get("/version"))["version"])
    except (EngineError, InvalidVersion) as error:
        logging.getLogger("sayso").warning("The server does not tell its version, so it counts as new. %s", error)
        version = None
    if version and _always_applies_the_head(version):
        return
    try:
        await server.post("/v1/completions", _ONE_TOKEN | {"model": model, "prompt": [token] * 2, "prompt_logprobs": 0})
    except EngineError as error:
        if "lm_head LoRA is enabled" in str(error):
            return
        raise
    raise SettingsError(
        f"This server, vLLM {version or 'of an unknown version'}, would answer without the adapter's lm_head, which "
        f"is the decision head. Start it with {_HEAD_FLAG}, and without --lora-target-modules."
    )


async def _cache_config(server: remote.Server) -> dict[str, str]:
    with suppress(EngineError, ValueError):
        for family in text_string_to_metric_families((await server.text("/metrics")).decode()):
            if family.name == "vllm:cache_config_info" and family.samples:
                labels = family.samples[0].labels
                if all(labels.get(name, "").isdecimal() for name in _ASSUMED_CACHE):
                    return labels
    return _ASSUMED_CACHE
