"""Checkpoint formats. The files decide which one applies; what is half-known is refused."""

from sayso.checkpoint.source import resolve
from sayso.formats import instruct, jade
from sayso.formats.checkpoint import Checkpoint
from sayso.settings import ModelSettings

# Tried in order. Each module has `matches(source)` and `read(source, settings)`.
_FORMATS = (jade,)

# Files that mark a trained checkpoint, which would answer wrongly if it were taken for a chat model.
_OTHER_FORMATS = {
    "joint_config.json": "a joint decision checkpoint",
    "vllm_readout.json": "a JEV v1.1 checkpoint",
    "decider_config.json": "a decider checkpoint",
    "adapter_vllm": "a JEV checkpoint",
    "decision.json": "a Bonsai checkpoint",
    "readout.safetensors": "a readout checkpoint (pplx or d3)",
    "decision_config.json": "a decision checkpoint without JADE's vllm-adapter folder",
    "adapter_config.json": "a bare adapter",
}


def open_checkpoint(settings: ModelSettings) -> Checkpoint:
    """Pins, verifies and describes a checkpoint. It loads no weights."""
    source = resolve(settings.model, settings.revision)
    for format_ in _FORMATS:
        if format_.matches(source):
            checkpoint: Checkpoint = format_.read(source, settings)
            return checkpoint
    for file, what in _OTHER_FORMATS.items():
        if (source.folder / file).exists():
            raise source.refuse(file, f"this marks {what}, which Sayso cannot run")
    return instruct.read(source, settings)
