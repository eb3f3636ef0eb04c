"""A vision model's own processor: which tokens stand for an image, and the pixels behind them."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cachetools import LRUCache
from PIL.Image import Image

from sayso.errors import UnsupportedRequestError, one_line
from sayso.runtime.checkpoint.source import Source

FILES = ("preprocessor_config.json", "processor_config.json")


class Processor:
    def __init__(self, source: Source, arguments: dict[str, Any], max_images: int) -> None:
        from transformers import AutoProcessor

        self._processor: Any = AutoProcessor.from_pretrained(source.folder, trust_remote_code=False)
        if unknown := sorted(arguments.keys() - self._processor.image_processor.valid_kwargs.__annotations__.keys()):
            raise ValueError(f"it has no argument named {unknown[0]}.")
        self.arguments = arguments
        self.max_images = max_images
        # What stands for one image in a prompt that has no chat template; only Qwen's is known.
        names = [getattr(self._processor, f"{name}_token", None) for name in ("vision_start", "image", "vision_end")]
        self.inline_marker = "".join(map(str, names)) if all(names) else None
        self.marker = self.inline_marker or str(names[1])
        self._expansions: LRUCache[object, list[int]] = LRUCache(256)
        # Its tokenizer changes its own settings on each call.
        self._lock = threading.RLock()

    @property
    def size(self) -> Any:
        """The bounds on an image's size that the processor's own files give."""
        return self._processor.image_processor.size

    def fewest_tokens(self, pictures: Sequence[Image]) -> int:
        """Returns a lower bound from the sizes alone. It is 0 except on Qwen, whose images can be huge and costly."""
        images = self._processor.image_processor
        if not (self.inline_marker and hasattr(images, "merge_size")):
            return 0
        # Here transformers knows the bounds only by their older names.
        size = self.arguments.get("size", self.size)
        bounds = {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]} | self.arguments
        with _refusing(pictures):
            patches = sum(images.get_number_of_image_patches(p.height, p.width, bounds) for p in pictures)
        return int(patches // images.merge_size**2)

    def expand(self, text: str, pictures: Sequence[Image]) -> list[int]:
        """Returns the ids of trusted `text`, with each image's marker expanded to the image's tokens."""
        key = (text, *(picture.size for picture in pictures))
        with self._lock:
            if key not in self._expansions:
                self._expansions[key] = self.inputs(text, pictures)["input_ids"][0].tolist()
            return self._expansions[key]

    def inputs(self, text: str, pictures: Sequence[Image]) -> dict[str, Any]:
        """Returns the model's arguments for `text` and its pictures."""
        options = {"add_special_tokens": False, "return_tensors": "pt", **self.arguments}
        with _refusing(pictures), self._lock:
            return dict(self._processor(text=[text], images=[list(pictures)], **options))


@contextmanager
def _refusing(pictures: Sequence[Image]) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        sizes = ", ".join(f"{picture.width} x {picture.height}" for picture in pictures)
        raise UnsupportedRequestError(f"This model cannot read an image of {sizes}: {one_line(error)}") from None
