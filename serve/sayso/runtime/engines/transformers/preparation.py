"""Which encoders run as a graph on a CPU. A graph is made and checked at a model's first start, and then cached."""

import gc
import importlib.metadata
import inspect
import logging
import math
import os
import platform
import random
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy

from sayso.core import documents
from sayso.errors import CheckpointError, SaysoError, one_line
from sayso.runtime.checkpoint import Weights
from sayso.runtime.engines.transformers.padded import Outputs, Padded
from sayso.runtime.prompts import Prompt

if TYPE_CHECKING:
    from sayso.runtime.engines.transformers.graph import Graph

# A trace keeps only the branches that its example took. The tests show that these take the same ones at any shape.
ARCHITECTURES = ("Bart", "Bert", "DebertaV2", "DistilBert", "Electra", "ModernBert", "MPNet", "Roberta", "XLMRoberta")
# No real encoder is smaller, and a toy would not repay its preparation.
FEWEST_PARAMETERS = 10_000_000
CACHED_GRAPHS = 8
_FILE = "graph.xml"
# The share of a vector's length by which a graph may miss the float32 network's. A wrong graph misses by about all.
_TOLERANCE = {"bfloat16": 0.15, "int8": 0.5}

_log = logging.getLogger("sayso")


def can_be_traced(weights: Weights) -> bool:
    names = [f"{name}{ending}" for name in ARCHITECTURES for ending in ("Model", "ForSequenceClassification")]
    return bool(weights.encoder) and weights.backbone.architecture in names and not weights.backbone.quantized


def is_worth_tracing(weights: Weights) -> bool:
    return can_be_traced(weights) and weights.parameters >= FEWEST_PARAMETERS


def gains_from_int8(weights: Weights) -> bool:
    """OpenVINO has fast kernels for it on x86."""
    return is_worth_tracing(weights) and platform.machine() == "x86_64"


def graph_of(weights: Weights, dtype: str) -> "Graph | None":
    """Returns None if PyTorch is to run the model. Only a graph can compute in int8."""
    name = weights.backbone.source.name
    if dtype == "int8" and not can_be_traced(weights):
        raise CheckpointError(f"{name} cannot run in int8, which is for {', '.join(ARCHITECTURES)}. Set another dtype.")
    if dtype != "int8" and not (dtype == "bfloat16" and is_worth_tracing(weights)):
        return None
    try:
        return _cached(weights, dtype) or _prepare(weights, dtype)
    except SaysoError:
        raise
    except Exception as error:
        if dtype == "int8":
            raise CheckpointError(f"{name} cannot run in int8: {one_line(error)} Set another dtype.") from error
        _log.warning("%s runs in PyTorch, which is slower, because it has no graph: %s", name, one_line(error))
        return None


def _folder(weights: Weights, dtype: str) -> Path:
    """Its name changes with all that a graph is made from, Sayso's own code included."""
    from huggingface_hub import constants

    assert weights.encoder and weights.sha256
    here = Path(__file__)
    sources = (
        here,
        here.with_name("graph.py"),
        here.with_name("padded.py"),
        Path(inspect.getfile(type(weights.encoder))),
    )
    versions = [importlib.metadata.version(name) for name in ("openvino", "torch", "transformers")]
    key = [weights.sha256, repr(weights.encoder), dtype, versions, *map(documents.file_digest, sources)]
    return Path(constants.HF_ASSETS_CACHE, "sayso", "graphs", documents.digest(key))


def _cached(weights: Weights, dtype: str) -> "Graph | None":
    from sayso.runtime.engines.transformers.graph import Graph

    if not os.access(file := _folder(weights, dtype) / _FILE, os.R_OK):
        return None
    try:
        if os.access(file.parent, os.W_OK):
            os.utime(file.parent)
        return Graph(file, dtype, weights.context_limit)
    except (OSError, RuntimeError) as error:
        _log.warning("The graph in %s cannot be read, so it is made again: %s", file.parent, one_line(error))
        shutil.rmtree(file.parent, ignore_errors=True)
        return None


def _prepare(weights: Weights, dtype: str) -> "Graph":
    from sayso.runtime.engines.transformers import graph

    _log.info("Preparing %s for %s. Later starts skip this.", weights.backbone.source.name, dtype)
    model, checks = _traced(weights, dtype)
    folder = _folder(weights, dtype)
    # Replicas may prepare one model at once. Each writes a draft, and the first to finish renames its own.
    draft = None
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        graph.save(model, draft / _FILE)
        # The file's weights are mapped, so letting go of the model frees its memory.
        model = draft / _FILE
        gc.collect()
    except (OSError, RuntimeError) as error:
        _log.warning("The graph cannot be cached, so each start will make it again: %s", one_line(error))
    try:
        compiled = graph.Graph(model, dtype, weights.context_limit)
        for batch, expected in checks:
            _check(compiled.run(batch), expected, dtype)
        if isinstance(model, Path):
            _keep(model.parent, folder)
        return compiled
    finally:
        if draft:
            shutil.rmtree(draft, ignore_errors=True)


def _traced(weights: Weights, dtype: str) -> tuple[Any, list[tuple[Padded, Outputs]]]:
    """Also returns batches of other shapes than the trace saw, with what the network gives for them."""
    from sayso.runtime.engines.transformers import graph

    assert weights.encoder
    network = weights.encoder.load(weights.backbone, "float32", "cpu")
    example, *others = (sample(weights, lengths) for lengths in ((16, 12), (24,), (21, 21), (150, 20, 90)))
    checks = [(batch, batch.through(network, "cpu")) for batch in others]
    return graph.trace(network, example, dtype), checks


def sample(weights: Weights, lengths: tuple[int, ...]) -> Padded:
    """Returns the model's example, filled to these lengths with random words. The second prompt has no marks."""
    assert weights.encoder
    draw, example, size, prompts = random.Random(0), weights.encoder.example, weights.backbone.vocabulary, []
    for at, length in enumerate(lengths):
        # Control tokens stand at either end of a vocabulary.
        words = draw.choices(range(size // 20, size // 5), k=min(length, weights.context_limit) - len(example))
        tokens = example.tokens[:1] + words + example.tokens[1:]
        prompts.append(Prompt(example.prefix, tokens, marks=() if at == 1 else example.marks))
    return Padded.of(prompts, weights.backbone.padding)


def _check(found: Outputs, expected: Outputs, dtype: str) -> None:
    # Scores are logits, which may all be near zero.
    for ours, theirs, least in zip(found, expected, (0, math.sqrt(expected[1].size)), strict=True):
        error = numpy.linalg.norm(ours - theirs) / max(float(numpy.linalg.norm(theirs)), least)
        if not error <= _TOLERANCE[dtype]:
            raise ArithmeticError(f"Its results differ from the model's by {error:.0%}.")


def _keep(draft: Path, folder: Path) -> None:
    try:
        draft.chmod(0o755)
        draft.rename(folder)
        for old in sorted(folder.parent.iterdir(), key=os.path.getmtime)[:-CACHED_GRAPHS]:
            shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        _log.debug("Another replica has changed the cache of graphs: %s", one_line(error))
