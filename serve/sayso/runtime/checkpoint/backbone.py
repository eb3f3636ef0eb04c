"""The model itself: a chat model, the base of an adapter, or an encoder."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from sayso.core import documents
from sayso.errors import one_line
from sayso.runtime.checkpoint.notes import Note
from sayso.runtime.checkpoint.source import Source

if TYPE_CHECKING:
    import torch

CONFIG = "config.json"
HEAD = "lm_head"
BARE = "Qwen3_5Model"
_RECURRENT = ("linear_attention", "mamba", "conv", "hybrid")
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True, slots=True, kw_only=True)
class Backbone:
    """The defaults are an encoder's."""

    source: Source
    # The class in transformers that it was built as.
    architecture: str
    # These count the text model, and the rest of a multimodal model.
    parameters: int
    vision_parameters: int = 0
    hidden_size: int
    vocabulary: int
    # Some of its layers are recurrent.
    hybrid: bool = False
    dtype: str
    quantized: bool
    context_limit: int | None
    # LongRoPE encodes every position differently once a prompt is longer than this.
    short_context: int | None = None
    # The text model sits inside a larger one, under `model.language_model`.
    multimodal: bool = False
    # transformers can load the text model without the rest.
    separable: bool = True
    # It has no language head, and its weights' names lack `model.`.
    bare: bool = True
    # [outputs, inputs] of each linear layer, under its name in the text-only model.
    linear_layers: dict[str, tuple[int, int]] = field(default_factory=dict)
    # The token that fills a batch's shorter rows.
    padding: int = 0
    # The folder of its config and its processor, if that is not the one of its weights.
    config_folder: str = ""
    # A file that adds a vision encoder to a text model's weights.
    vision_file: str = ""

    @property
    def config_file(self) -> Path:
        return self.source.folder / self.config_folder / CONFIG

    def fetch(self) -> list[Path]:
        """Downloads the weights if need be, and returns their files."""
        self.source.fetch(self._file_names())
        self.check_files()
        return self.files()

    def files(self) -> list[Path]:
        return [self.source.folder / name for name in self._file_names()]

    def check_files(self) -> None:
        for name in self._file_names():
            if not self.source.has(name):
                raise self.source.refuse(name, "the file is missing; weights must be in safetensors")

    def _file_names(self) -> list[str]:
        is_sharded = self.source.has(_INDEX) and not self.source.has(_SINGLE_FILE)
        shards = sorted(set(self.source.read_json(_INDEX).get("weight_map", {}).values())) if is_sharded else []
        return (shards or [_SINGLE_FILE]) + ([self.vision_file] if self.vision_file else [])

    def head(self) -> "torch.Tensor":
        """Returns the language head's weights, which may be the embeddings."""
        for suffix in (f"{HEAD}.weight", "embed_tokens.weight"):
            for file in self.fetch():
                with safe_open(file, "pt") as tensors:
                    if name := next((key for key in tensors.keys() if key.endswith(suffix)), None):  # noqa: SIM118
                        weight: torch.Tensor = tensors.get_tensor(name)
                        return weight
        raise self.source.refuse(_SINGLE_FILE, "the weights have no language head")


def read_backbone(source: Source, *, bare: bool = False) -> Backbone:
    """Builds the model with no storage behind it, to learn its size and its layers."""
    raw = source.read_json(CONFIG)
    if not bare and raw.get("architectures") == [BARE]:
        raise source.refuse(CONFIG, "describes a model without a head, which only a readout checkpoint can use")

    import torch
    import transformers

    with _building(source, "a causal language model") as config:
        text = config.get_text_config()
        has_vision = text is not config and not config.is_encoder_decoder
        has_vision = has_vision and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        loader: Any = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
        model = loader.from_config(config, trust_remote_code=False)
    language = (
        torch.nn.ModuleDict({"model": model.get_decoder(), HEAD: model.get_output_embeddings()})
        if has_vision
        else model
    )
    rope = getattr(text, "rope_parameters", None) or {}
    return Backbone(
        source=source,
        architecture=type(model).__name__,
        parameters=_count(model.get_decoder() if bare else language),
        vision_parameters=_count(model) - _count(language),
        hidden_size=model.get_input_embeddings().embedding_dim,
        vocabulary=model.get_input_embeddings().num_embeddings,
        hybrid=any(kind in _RECURRENT for kind in getattr(text, "layer_types", None) or ()),
        dtype=str(text.dtype or config.dtype or torch.float32).removeprefix("torch."),
        quantized="quantization_config" in raw,
        context_limit=getattr(text, "max_position_embeddings", None),
        short_context=rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None,
        multimodal=text is not config,
        separable=type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        bare=bare,
        linear_layers={
            name: (module.out_features, module.in_features)
            for name, module in language.named_modules()
            if isinstance(module, torch.nn.Linear)
        },
    )


def read_encoder(source: Source, *, classifier: bool = False) -> Backbone:
    """Does the same for a model that gives no words, but hidden states or, as a `classifier`, classes."""
    note = Note(source, classifier, documents.file_digest(Path(__file__)))
    note.write(facts := note.read() or _describe_encoder(source, classifier))
    return Backbone(source=source, **facts)


def _describe_encoder(source: Source, classifier: bool) -> dict[str, Any]:
    import torch
    import transformers

    with _building(source, "a text encoder") as config:
        loader: Any = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModel
        model = loader.from_config(config, trust_remote_code=False)
        embeddings = model.get_input_embeddings()
    if (config.is_encoder_decoder and not classifier) or hasattr(config, "text_config"):
        raise source.refuse(CONFIG, "describes a text encoder inside a larger model, which Sayso cannot run")
    positions = getattr(config, "max_position_embeddings", None)
    # RoBERTa and its relatives number their positions from after the padding token's.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if positions and (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1
    return {
        "architecture": type(model).__name__,
        "parameters": _count(model),
        "hidden_size": config.hidden_size,
        "vocabulary": embeddings.num_embeddings,
        "dtype": str(config.dtype or torch.float32).removeprefix("torch."),
        "quantized": hasattr(config, "quantization_config"),
        "context_limit": positions,
        "padding": getattr(config, "pad_token_id", None) or 0,
    }


def in_multimodal_model(tensor: str) -> str:
    """Returns the name that a text model's tensor has once a vision encoder stands beside that model."""
    return re.sub(r"^model\.(?!language_model\.|visual\.)", "model.language_model.", tensor)


@contextmanager
def _building(source: Source, kind: str) -> Iterator[Any]:
    """Yields the model's config. What is built from it meanwhile has no storage."""
    import torch
    import transformers

    if (model_type := source.read_json(CONFIG).get("model_type")) not in list(transformers.CONFIG_MAPPING):
        raise source.refuse(CONFIG, f"transformers knows no model_type {model_type!r}, and no remote code is run")
    try:
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        with torch.device("meta"):
            yield config
    except Exception as error:
        reason = one_line(error).partition(" Model type should be")[0]
        raise source.refuse(CONFIG, f"does not describe {kind} ({reason})") from error


def _count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
