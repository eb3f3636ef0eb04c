"""Says what a loaded model is, so that results which may not be mixed can be told apart."""

import dataclasses

from sayso.core import documents
from sayso.core.decision import Provenance
from sayso.operation.settings import ModelSettings
from sayso.runtime.engines.base import Engine
from sayso.runtime.formats.planner import Checkpoint
from sayso.runtime.replica.precision import precision_of

# These change no answer, and the cluster sets them for replicas that share a GPU.
_MEMORY_ARGUMENTS = ("gpu_memory_utilization", "kv_cache_memory_bytes")


def provenance_of(checkpoint: Checkpoint, engine: Engine, settings: ModelSettings) -> Provenance:
    """The hash leaves out `engine_url`, because each of a cluster's replicas has its own."""
    found = checkpoint.provenance(engine.name)
    arguments = {name: value for name, value in settings.engine_args.items() if name not in _MEMORY_ARGUMENTS}
    weights = found.model_id, found.weights_sha256, settings.engine_model, settings.merge_adapter
    prompt = found.prompt_sha256, found.tokenizer_revision, found.rotations, repr(sorted(settings.image_args.items()))
    arithmetic = engine.name, engine.precision, repr(sorted(arguments.items()))
    return dataclasses.replace(
        found, model_sha256=documents.digest([weights, prompt, arithmetic]), precision=precision_of(engine)
    )
