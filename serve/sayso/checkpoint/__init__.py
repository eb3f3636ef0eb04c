"""A checkpoint's files: resolved to one commit, verified, and described without loading weights."""

from dataclasses import dataclass

from sayso.checkpoint.adapter import Adapter
from sayso.checkpoint.backbone import Backbone


@dataclass(frozen=True, slots=True)
class Weights:
    """All that an engine needs to know of a checkpoint."""

    backbone: Backbone
    adapter: Adapter | None
    # Every token that can be an answer.
    labels: tuple[int, ...]
    context_limit: int

    def fetch(self) -> None:
        """Downloads the model's weights if need be, and makes the checks that need them."""
        self.backbone.fetch()
        if self.adapter:
            self.adapter.check_head_copy(self.backbone)
