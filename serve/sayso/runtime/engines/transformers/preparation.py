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
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy
from huggingface_hub import constants

from sayso.core import documents
from sayso.errors import CheckpointError, DataError, SaysoError, one_line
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
_FILE, _DIGESTS = "graph.xml", "digests"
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
        return _load(weights, dtype)
    except SaysoError:
        raise
    except Exception as error:
        if dtype == "int8":
            raise CheckpointError(f"{name} cannot run in int8: {one_line(error)} Set another dtype.") from error
        _log.warning("%s runs in PyTorch, which is slower, because it has no graph: %s", name, one_line(error))
        return None


def _folder(weights: Weights, dtype: str) -> Path:
    """Its name changes with all that a graph is made from, Sayso's own code included."""
    assert weights.encoder and weights.sha256
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(inspect.getfile(weights.encoder.load.func))]
    versions = [importlib.metadata.version(name) for name in ("openvino", "torch", "transformers")]
    key = [weights.sha256, repr(weights.encoder.load.args), dtype, versions, *map(documents.file_digest, sources)]
    return Path(constants.HF_ASSETS_CACHE, "sayso", "graphs", documents.digest(key))


def _load(weights: Weights, dtype: str) -> "Graph":
    from sayso.runtime.engines.transformers import graph

    folder, compile_ = _folder(weights, dtype), partial(graph.Graph, dtype=dtype, longest=weights.context_limit)
    if os.access(folder, os.R_OK):
        with suppress(OSError):
            os.utime(folder)
        try:
            if (folder / _DIGESTS).read_bytes() != _digests(folder):
                raise DataError("Its files have changed.")
            return compile_(folder / _FILE)
        except (OSError, RuntimeError, DataError) as error:
            _log.warning("The graph in %s cannot be read, so it is made again: %s", folder, one_line(error))
            shutil.rmtree(folder, ignore_errors=True)

    _log.info("Preparing %s for %s. Later starts skip this.", weights.backbone.source.name, dtype)
    assert weights.encoder
    network = weights.encoder.load(weights.backbone, "float32", "cpu")
    # The graph is checked at other shapes than the trace saw.
    example, *others = (sample(weights, lengths) for lengths in ((16, 12), (24,), (21, 21), (150, 20, 90)))
    checks = [(batch, batch.through(network, "cpu")) for batch in others]
    model = graph.trace(network, example, dtype)
    del network
    with ExitStack() as drafts:
        try:
            # Replicas may prepare one model at once. Each writes a draft, and the first to finish renames its own.
            folder.parent.mkdir(parents=True, exist_ok=True)
            draft = Path(drafts.enter_context(TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True)))
            graph.save(model, draft / _FILE)
            (draft / _DIGESTS).write_bytes(_digests(draft))
            # The file's weights are mapped, so letting go of the model frees its memory.
            model = draft / _FILE
            gc.collect()
        except (OSError, RuntimeError) as error:
            _log.warning("The graph cannot be cached, so each start will make it again: %s", one_line(error))
        compiled = compile_(model)
        for batch, expected in checks:
            _check(compiled.run(batch), expected, dtype)
        if isinstance(model, Path):
            _keep(model.parent, folder)
        return compiled


def _digests(folder: Path) -> bytes:
    """OpenVINO would run damaged weights, such as a power cut leaves, without complaint."""
    return documents.line([documents.file_digest(folder / name) for name in (_FILE, "graph.bin")])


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
