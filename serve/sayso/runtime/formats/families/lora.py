"""A LoRA that PEFT has saved, over a chat model. It is asked as its base is."""

from sayso.operation.settings import ModelSettings
from sayso.runtime.checkpoint import adapter
from sayso.runtime.checkpoint.source import Source
from sayso.runtime.formats import release
from sayso.runtime.formats.families import instruct
from sayso.runtime.formats.planner import Checkpoint


def read(source: Source, settings: ModelSettings) -> Checkpoint:
    backbone, lora = release.open_peft_adapter(source, settings)
    return instruct.describe("lora", source, adapter.CONFIG, backbone, lora, settings)
