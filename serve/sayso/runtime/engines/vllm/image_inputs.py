"""Prompts with images, as vLLM's engine takes them. Its processor runs once for all the prompts that share them."""

import asyncio
from typing import Any

from cachetools import LRUCache

from sayso.errors import EngineError
from sayso.runtime.prompts import Images

# Qwen's pixels take up to 12 KB for each token.
_KEPT_TOKENS = 16_384


class ImageInputs:
    """vLLM's own cache of processed images is off: a cancelled request can put its two halves out of step."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._processed: LRUCache[object, tuple[int, asyncio.Task[dict[str, Any]]]] = LRUCache(
            _KEPT_TOKENS, getsizeof=lambda entry: min(entry[0], _KEPT_TOKENS)
        )

    async def input(self, images: Images, tokens: list[int], salt: str) -> dict[str, Any]:
        key = (images.key, salt, *images.bare)
        if key not in self._processed:
            self._processed[key] = len(images.tokens), asyncio.create_task(self._process(images, salt))
        try:
            processed = await asyncio.shield(self._processed[key][1])
        except Exception:
            self._processed.pop(key, None)
            raise
        return processed | {"prompt_token_ids": tokens}

    async def _process(self, images: Images, salt: str) -> dict[str, Any]:
        prompt = {
            "prompt_token_ids": list(images.bare),
            "multi_modal_data": {"image": images.pictures},
            # The encoder's cache goes by these, and ignores cache_salt.
            "multi_modal_uuids": {"image": [salt + digest.hex() for digest in images.digests]},
        }
        [rendered] = await self._llm.renderer.render_cmpl_async([prompt])
        if rendered["prompt_token_ids"] != images.tokens:
            raise EngineError("it gives an image other tokens than the model's processor does. Set max_images to 0.")
        return {name: value for name, value in rendered.items() if name not in ("arrival_time", "prompt")}
