"""The language model itself: a chat model, or the base of an adapter."""

from dataclasses import dataclass
from pathlib import Path

from sayso.checkpoint.source import Source
from sayso.errors import one_line

CONFIG = "config.json"
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True, slots=True)
class Backbone:
    source: Source
    parameters: int
    dtype: str
    quantized: bool
    context_limit: int | None
    # LongRoPE encodes every position differently once a prompt is longer than this.
    short_context: int | None
    # The text model sits inside a larger one, under `model.language_model`.
    multimodal: bool
    # [outputs, inputs] of each linear layer, under its name in the text-only model.
    linear_layers: dict[str, tuple[int, int]]

    def fetch(self) -> list[Path]:
        """Downloads the weights if need be, and returns their files."""
        source = self.source
        names = [_SINGLE_FILE]
        if (source.folder / _INDEX).is_file() and not (source.folder / _SINGLE_FILE).is_file():
            names = sorted(set(source.read_json(_INDEX).get("weight_map", {}).values())) or names
        source.fetch(names)
        for name in names:
            if not (source.folder / name).is_file():
                raise source.refuse(name, "the file is missing; weights must be in safetensors")
        return [source.folder / name for name in names]


def read_backbone(source: Source) -> Backbone:
    """Builds the model with no storage behind it, to learn its size and its layers."""
    raw = source.read_json(CONFIG)

    import torch
    from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

    if (model_type := raw.get("model_type")) not in list(CONFIG_MAPPING):
        raise source.refuse(CONFIG, f"transformers knows no model_type {model_type!r}, and no remote code is run")
    try:
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:
        reason = one_line(error).partition(" Model type should be")[0]
        raise source.refuse(CONFIG, f"does not describe a causal language model ({reason})") from error
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    return Backbone(
        source=source,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        dtype=str(text.dtype or config.dtype or torch.float32).removeprefix("torch."),
        quantized="quantization_config" in raw,
        context_limit=getattr(text, "max_position_embeddings", None),
        short_context=rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None,
        multimodal=text is not config,
        linear_layers={
            name: (module.out_features, module.in_features)
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear)
        },
    )
