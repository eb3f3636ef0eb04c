"""SmolLM2-135M at Sayso's default settings, beside llama.cpp at Q8_0, which is called as a library."""

import ctypes
import importlib
import random
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy
import torch

from benchmarks import page, ratios
from benchmarks.setup import Setup
from sayso import Decider
from sayso.bench.workloads import QUESTION_WORDS, WORDS
from sayso.core.questions import Query, validate
from sayso.operation.settings import ModelSettings
from sayso.runtime import formats
from sayso.runtime.engines.transformers.packing import common_length
from sayso.runtime.prompts import Prompt
from tests import ggufs, releases

# By name, the words of the state and the number of questions.
REQUESTS = {"one question about 100 words": (100, 1), "8 questions about 1,000 words": (1000, 8)}
_CONTEXT = 2048
# A side's threads spin for a moment after its work, which would slow the next side.
_SETTLE_SECONDS = 0.02


class LlamaCpp:
    """It reads a state once and all of its questions in the same batch, and keeps the opening that states share."""

    def __init__(self, api: Any, file: Path, *, flash_attention: bool) -> None:
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = _CONTEXT
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.n_seq_max = max(count for _, count in REQUESTS.values())
        options.kv_unified, options.flash_attn_type = True, int(flash_attention)
        model = api.llama_model_load_from_file(bytes(file), api.llama_model_default_params())
        self._api, self._context = api, api.llama_init_from_model(model, options)
        self._batch = api.llama_batch_init(_CONTEXT, 0, options.n_seq_max)
        self._latest: list[int] = []

    def read(self, prompts: Sequence[Prompt]) -> list[numpy.ndarray]:
        api, batch, state, everyone = self._api, self._batch, prompts[0].prefix.tokens, range(len(prompts))
        cached, self._latest = common_length([state, self._latest]), state
        memory = api.llama_get_memory(self._context)
        api.llama_memory_seq_keep(memory, 0)
        api.llama_memory_seq_rm(memory, 0, cached, -1)
        for sequence in everyone[1:]:
            api.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
        rows, ends = [(state[at], at, everyone) for at in range(cached, len(state))], []
        for sequence, prompt in enumerate(prompts):
            rows += [(token, at, [sequence]) for at, token in enumerate(prompt.suffix, len(state))]
            ends.append(len(rows) - 1)
        batch.n_tokens = len(rows)
        for row, (token, position, sequences) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, row in ends
            batch.n_seq_id[row] = len(sequences)
            for at, sequence in enumerate(sequences):
                batch.seq_id[row][at] = sequence
        if status := api.llama_decode(self._context, batch):
            raise SystemExit(f"llama.cpp failed with status {status}.")
        logits = [api.llama_get_logits_ith(self._context, end) for end in ends]
        odds = [numpy.exp([row[label] for label in prompt.labels]) for row, prompt in zip(logits, prompts, strict=True)]
        return [each / each.sum() for each in odds]


def _quantized(api: Any, model: Path, folder: Path) -> Path:
    options, file = api.llama_model_quantize_default_params(), folder / "q8_0.gguf"
    options.ftype = api.LLAMA_FTYPE_MOSTLY_Q8_0
    if api.llama_model_quantize(bytes(ggufs.model(model, folder / "f32.gguf")), bytes(file), ctypes.byref(options)):
        raise SystemExit("llama.cpp could not quantize the model.")
    return file


@cache
def _peer(package: Path, model: Path, flash_attention: bool) -> Callable[[str, dict[str, Any]], object]:
    """Returns a function that answers a request. It has Sayso's prompts, from Sayso's tokenizer."""
    sys.path.append(str(package))
    api = importlib.import_module("llama_cpp")
    checkpoint = formats.open_checkpoint(ModelSettings(model=str(model)))
    with tempfile.TemporaryDirectory() as folder:
        peer = LlamaCpp(api, _quantized(api, model, Path(folder)), flash_attention=flash_attention)
    return lambda state, questions: peer.read(
        checkpoint.prompts(validate(Query, {"state": state, "questions": questions}).to_request(None))
    )


def _time_peer(options: tuple[Path, Path, bool], shape: tuple[int, int], piece: int) -> tuple[int, float]:
    return 1, ratios.timed(partial(_peer(*options), *request(*shape, piece)))


def request(words: int, count: int, piece: int) -> tuple[str, dict[str, Any]]:
    draw = random.Random(f"{words} {piece}")
    state, *asked = (" ".join(draw.choices(WORDS, k=length)) for length in (words, *[QUESTION_WORDS] * count))
    return state, {f"q{at}": {"type": "noul", "instructions": f"{text}?"} for at, text in enumerate(asked)}


def speed(setup: Setup, package: Path | None, pace: ratios.Pace = ratios.THOROUGH) -> str:
    """`package` is the folder that holds the package `llama_cpp`."""
    if not package:
        raise SystemExit("This part needs --llama-cpp.")
    model, table = releases.download(), []

    def ours(shape: tuple[int, int], piece: int) -> tuple[int, float]:
        time.sleep(_SETTLE_SECONDS)
        return 1, ratios.timed(partial(decider.decide, *request(*shape, piece)))

    def theirs(shape: tuple[int, int], flash_attention: bool, piece: int) -> tuple[int, float]:
        time.sleep(_SETTLE_SECONDS)
        return apart.submit(_time_peer, (package, model, flash_attention), shape, piece).result()

    # In one process, the two sides would share OpenMP's threads.
    with ProcessPoolExecutor(1, get_context("spawn")) as apart, Decider(model, device="cpu") as decider:
        for name, shape in REQUESTS.items():
            ways = [partial(ours, shape), partial(theirs, shape, True), partial(theirs, shape, False)]
            for way in ways:
                way(0)
            tokens = decider.decide(*request(*shape, -1)).usage.computed_tokens
            ratio = min(ratios.compare(*ways, pace=pace), key=lambda ratio: ratio.value)
            table.append((name, f"{tokens:,}", ratio, f"{tokens * ratio.ours:,.0f}", f"{tokens * ratio.theirs:,.0f}"))
    method = f"llama.cpp with or without flash attention, whichever is faster; {ratios.METHOD}"
    headings = ("request", "tokens computed", "speed", "tokens a second", "llama.cpp's")
    return f"{page.table(headings, table)}\n\n{setup.describe(method=method)}"
