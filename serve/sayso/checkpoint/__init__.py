"""A checkpoint's files: resolved to one commit, verified, and described without loading weights."""

from dataclasses import dataclass

from sayso.checkpoint import manifest
from sayso.checkpoint.adapter import Adapter
from sayso.checkpoint.backbone import Backbone
from sayso.checkpoint.head import Head
from sayso.checkpoint.processor import Processor


@dataclass(frozen=True, slots=True)
class Weights:
    """All that an engine needs to know of a checkpoint."""

    backbone: Backbone
    adapter: Adapter | None
    # Every token that can be an answer.
    labels: tuple[int, ...]
    context_limit: int
    head: Head | None = None
    # This is None if the model is served without images.
    processor: Processor | None = None
    # In a non-causal model the attention layers see the whole prompt, so no two prompts share any work.
    causal: bool = True

    @property
    def parameters(self) -> int:
        vision = self.backbone.vision_parameters if self.processor else 0
        return self.backbone.parameters + vision + (self.adapter.parameters if self.adapter else 0)

    def fetch(self) -> None:
        """Downloads the model's weights if need be, and makes the checks that need them."""
        self.backbone.fetch()
        manifest.verify_weights(self.backbone.source)
        if self.adapter:
            self.adapter.check_head_copy(self.backbone)
