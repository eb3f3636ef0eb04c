"""A LoRA that PEFT has saved, over a chat model. It is asked as its base is."""

from sayso.checkpoint import adapter
from sayso.checkpoint.source import Source
from sayso.formats import release
from sayso.formats.families import instruct
from sayso.formats.planner import Checkpoint
from sayso.settings import ModelSettings


def read(source: Source, settings: ModelSettings) -> Checkpoint:
    backbone, lora = release.open_peft_adapter(source, settings)
    return instruct.describe("lora", source, adapter.CONFIG, backbone, lora, settings)
