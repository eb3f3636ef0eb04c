"""A checkpoint's files: resolved to one commit, verified, and described without loading weights."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from sayso.core import documents
from sayso.runtime.checkpoint import adapter as lora
from sayso.runtime.checkpoint import manifest
from sayso.runtime.checkpoint.adapter import Adapter
from sayso.runtime.checkpoint.backbone import Backbone
from sayso.runtime.checkpoint.head import HeadFile
from sayso.runtime.checkpoint.networks import Encoder, Scorer
from sayso.runtime.checkpoint.processor import Processor


@dataclass(frozen=True, slots=True)
class Weights:
    """All that an engine needs to know of a checkpoint."""

    backbone: Backbone
    adapter: Adapter | None
    # Every token that can be an answer. A model with an encoder or a scorer has none.
    labels: tuple[int, ...]
    context_limit: int
    head: HeadFile | None = None
    # This is None if the model is served without images.
    processor: Processor | None = None
    # In a non-causal model the attention layers see the whole prompt, so no two prompts share any work.
    causal: bool = True
    encoder: Encoder | None = None
    scorer: Scorer | None = None
    # This is None until `hashed` has read the files.
    sha256: str | None = None

    @property
    def parameters(self) -> int:
        vision = self.backbone.vision_parameters if self.processor else 0
        return self.backbone.parameters + vision + sum(part.parameters for part in (self.adapter, self.scorer) if part)

    @property
    def shares_prefixes(self) -> bool:
        """Whether a prompt can start from a cached state."""
        return self.causal and not (self.scorer and self.scorer.reads_state)

    def fetch(self) -> None:
        """Downloads the model's weights if need be, and makes the checks that need them."""
        self.backbone.fetch()
        manifest.verify(self.backbone.source, weights=True)
        if self.adapter:
            self.adapter.check_head_copy(self.backbone)

    def hashed(self) -> Self:
        """Returns a copy with a hash of every byte of the weights and their configs, if all of those are here."""
        if self.sha256 or self.adapter is lora.ELSEWHERE:
            return self
        files = [self.backbone.config_file, *self.backbone.files()]
        if self.adapter:
            files += [self.adapter.folder / lora.CONFIG, self.adapter.folder / lora.WEIGHTS]
        files += [part.file for part in (self.head, self.scorer) if part and part.file]
        if not all(file.is_file() for file in files):
            return self
        with ThreadPoolExecutor() as threads:
            return dataclasses.replace(self, sha256=documents.digest(list(threads.map(documents.file_digest, files))))
