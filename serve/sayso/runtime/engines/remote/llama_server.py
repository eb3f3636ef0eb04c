"""A llama-server that someone already runs, asked through `/completion`."""

import asyncio
import base64
import dataclasses
import io
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import PurePath
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakValueDictionary

from cachetools import LRUCache

from sayso.core.decision import MAX_OPTIONS
from sayso.errors import SettingsError, UnsupportedRequestError
from sayso.runtime.checkpoint import Weights
from sayso.runtime.engines.base import Output, Vocabulary
from sayso.runtime.engines.completions import CompletionEngine
from sayso.runtime.engines.remote import server as remote
from sayso.runtime.engines.remote.replies import llama_computed, read_llama
from sayso.runtime.prompts import Images, Prompt

# The server returns only the likeliest tokens. We ask for 16 per label, and for the larger number if one is missing.
TOP_PER_LABEL = 16
LARGER_TOP = 32_768
_FEWEST_TOP = 256
# Each slot has its own cache. So the prompts about a state of this many tokens take turns, to stay in one slot.
_ONE_SLOT_TOKENS = 128


class LlamaServerEngine(CompletionEngine):
    name = "llama-server"

    def __init__(
        self, server: remote.Server, weights: Weights, tokenizer: Vocabulary, props: dict[str, Any], lora: list[Any]
    ) -> None:
        super().__init__(MAX_OPTIONS, snapshot_unit=1 if weights.backbone.hybrid else None)
        self._server, self._weights, self._tokenizer = server, weights, tokenizer
        # The name of a GGUF file tells its quantizations apart.
        self.precision = PurePath(props.get("model_path", "")).name
        self._marker: str = props.get("media_marker", "<__media__>")
        self._slots: int = props.get("total_slots", 1)
        # The server reuses its cache only between requests with the same list.
        self._common = {"n_predict": 1, "temperature": 0, "post_sampling_probs": False, "lora": lora}
        self._turns: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._files: WeakKeyDictionary[Images, list[str]] = WeakKeyDictionary()
        self._sent: LRUCache[bytes, bool] = LRUCache(4096)

    @classmethod
    async def connect(
        cls, server: remote.Server, weights: Weights, tokenizer: Vocabulary, named: str | None
    ) -> tuple[Self, Weights]:
        if not weights.causal:
            raise SettingsError("llama-server gives no logprobs for a non-causal model. Use vllm or transformers.")
        props, loaded = await server.get("/props"), await server.get("/lora-adapters")
        adapters = [PurePath(adapter["path"]).name for adapter in loaded]
        chosen = remote.choose(weights, [PurePath(props["model_path"]).name], adapters, named)
        lora = [
            {"id": a["id"], "scale": 1.0 if name == chosen else 0.0} for a, name in zip(loaded, adapters, strict=True)
        ]
        await remote.check_tokenizer(server, weights, tokenizer, "content", add_special=False)
        weights = dataclasses.replace(
            weights,
            context_limit=min(weights.context_limit, props["default_generation_settings"]["n_ctx"]),
            processor=weights.processor if props.get("modalities", {}).get("vision") else None,
        )
        return cls(server, weights, tokenizer, props, lora), weights

    async def complete(self, prompt: Prompt, *, keep: int = 0) -> Output:
        images, salt, labels = prompt.prefix.images, prompt.prefix.salt, prompt.labels
        # Only a prefix request is kept. A hybrid model resumes here from a prompt's very end, so it is the state alone.
        tokens = prompt.tokens[: max(keep or len(prompt), len(images.tokens) if images else 1)]
        request = self._common | {"prompt": await self._with_images(images, tokens, bool(keep)) if images else tokens}
        async with self._turn(prompt):
            # The server has no salt. So a salted state is computed afresh the first time, whoever else has sent it.
            request["cache_prompt"] = not salt or prompt.prefix.key in self._sent
            self._sent[prompt.prefix.key] = True
            if keep:
                top, computed = dict[int, float](), llama_computed(await self._server.post("/completion", request))
            else:
                top, computed = await self._top(request, max(_FEWEST_TOP, TOP_PER_LABEL * len(labels)), labels[0])
            if not keep and not top.keys() >= set(labels):
                top, more = await self._top(request | {"cache_prompt": True}, LARGER_TOP, labels[0])
                computed += more
        if computed >= len(prompt.prefix.tokens):
            # A new state has taken a slot, and a state is trusted for half a turnover.
            self.turnover += 0.5 / self._slots
        floor, missing = min(top.values(), default=0) - 1, (at for at, label in enumerate(labels) if label not in top)
        return Output([top.get(label, floor) for label in labels], tuple(missing), computed_tokens=computed)

    def _turn(self, prompt: Prompt) -> AbstractAsyncContextManager[None]:
        if len(prompt.prefix.tokens) < _ONE_SLOT_TOKENS:
            return nullcontext()
        return self._turns.setdefault(prompt.prefix.key, asyncio.Lock())

    async def _top(self, request: dict[str, Any], count: int, label: int) -> tuple[dict[int, float], int]:
        vocabulary, forced, computed = self._weights.backbone.vocabulary, None, 0
        request = request | {"n_probs": min(count, vocabulary)}
        body = await self._server.post("/completion", request)
        if isinstance(body, dict) and not body.get("completion_probabilities"):
            # The server omits logprobs when it samples half a character. A bias changes the sample, but no logprob.
            forced, computed = label, llama_computed(body)
            body = await self._server.post("/completion", request | {"logit_bias": [[label, 1000]]})
        length = len(request["prompt"]) if isinstance(request["prompt"], list) else None
        return read_llama(body, vocabulary, length, forced), computed + llama_computed(body)

    async def _with_images(self, images: Images, tokens: list[int], is_prefix: bool) -> dict[str, Any]:
        """Images go only with text, which the server tokenizes itself, control tokens and all."""
        assert self._weights.processor
        bare = images.bare + tokens[len(images.tokens) :]
        text = self._tokenizer.decode(bare)
        if self._marker in text or (not is_prefix and self._tokenizer.encode_trusted(text) != bare):
            raise UnsupportedRequestError("Beside an image, llama-server cannot read a control token's name as text.")
        if images not in self._files:
            self._files[images] = await asyncio.to_thread(lambda: list(map(_png, images.pictures)))
        text = text.replace(self._weights.processor.marker, self._marker)
        return {"prompt_string": text, "multimodal_data": self._files[images]}

    async def check(self) -> None:
        await self._server.text("/health")

    def close(self) -> None:
        self._server.close()


def _png(picture: Any) -> str:
    """Returns the decoded picture as a base64 PNG, because the server reads neither WebP nor EXIF."""
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()
