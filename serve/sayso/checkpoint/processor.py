"""A vision model's own processor: which tokens stand for an image, and the pixels behind them."""

import threading
from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache
from PIL.Image import Image

from sayso.checkpoint.source import Source
from sayso.errors import UnsupportedRequestError, one_line

FILES = ("preprocessor_config.json", "processor_config.json")


class Processor:
    def __init__(self, source: Source, arguments: dict[str, Any], max_images: int) -> None:
        from transformers import AutoProcessor

        self._processor: Any = AutoProcessor.from_pretrained(source.folder, trust_remote_code=False)
        self.arguments = arguments
        self.max_images = max_images
        # What stands for one image in a prompt that has no chat template; only Qwen's is known.
        names = [getattr(self._processor, f"{name}_token", None) for name in ("vision_start", "image", "vision_end")]
        self.inline_marker = "".join(map(str, names)) if all(names) else None
        self._expansions: LRUCache[object, list[int]] = LRUCache(256)
        # Its tokenizer changes its own settings on each call.
        self._lock = threading.RLock()

    def expand(self, text: str, pictures: Sequence[Image]) -> list[int]:
        """The ids of `text`, which is never a user's, with each image's marker grown to the image's tokens."""
        key = (text, *(picture.size for picture in pictures))
        with self._lock:
            if key not in self._expansions:
                self._expansions[key] = self.inputs(text, pictures)["input_ids"][0].tolist()
            return self._expansions[key]

    def inputs(self, text: str, pictures: Sequence[Image]) -> dict[str, Any]:
        """The model's arguments for `text` and its pictures."""
        try:
            with self._lock:
                return dict(
                    self._processor(
                        text=[text],
                        images=[list(pictures)],
                        add_special_tokens=False,
                        return_tensors="pt",
                        **self.arguments,
                    )
                )
        except (ValueError, RuntimeError) as error:
            sizes = ", ".join(f"{picture.width} x {picture.height}" for picture in pictures)
            raise UnsupportedRequestError(f"This model cannot read an image of {sizes}: {one_line(error)}") from None
