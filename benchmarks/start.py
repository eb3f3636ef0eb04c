"""The check of the cache at a replica's start: what it costs, and how far faults are from rounding."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks import page
from benchmarks.setup import CONTEXT_LIMIT, Setup, log
from sayso import Decider
from sayso.operation.settings import ModelSettings
from sayso.runtime.engines.vllm import cache_check
from sayso.runtime.formats import open_checkpoint
from tests import releases

_FAULTY = "tests.runtime.engines.faulty_scheduler"
_SCHEDULERS = {
    "Sayso's scheduler": {},
    "a wrong snapshot at a state's end": {"scheduler_cls": f"{_FAULTY}.wrong_at_a_states_end"},
    "a snapshot that is copied too early": {"scheduler_cls": f"{_FAULTY}.wrong_in_the_next_step"},
    "a wrong snapshot at a block's end": {"scheduler_cls": f"{_FAULTY}.wrong_at_a_blocks_end"},
}


def _start(model: Path, engine_args: dict) -> tuple[float, float, float]:
    """Returns the largest gap, and the seconds of the check and of the whole start."""
    measured = []

    async def timed_check(engine, weights, vocabulary, _, device: str) -> None:
        began = time.perf_counter()
        gaps = await cache_check.measure(engine, weights, vocabulary, device)
        measured.extend([max(gaps.values()), time.perf_counter() - began])

    began = time.perf_counter()
    with (
        mock.patch.object(cache_check, "check", timed_check),
        Decider(model, engine="vllm", context_limit=CONTEXT_LIMIT, engine_args=engine_args),
    ):
        return *measured, time.perf_counter() - began


def _in_plain_transformers(model: Path) -> dict[str, float]:
    """The gaps that rounding and a wrong state cause, on the check's kind of prompt."""
    import torch

    checkpoint = open_checkpoint(ModelSettings(model=str(model)))
    vocabulary, labels = checkpoint.family.tokenizer, list(checkpoint.weights.labels[:128])
    question = vocabulary.encode_trusted(cache_check.QUESTION)

    @torch.inference_mode()
    def logits(dtype: torch.dtype, extra_tokens: int = 0) -> list[list[float]]:
        network = releases.load_base(model).to(dtype)
        prompts = [cache_check.sample_state(vocabulary, length + extra_tokens) + question for length in (64, 128, 192)]
        return [network(torch.tensor([prompt])).logits[0, -1, labels].tolist() for prompt in prompts]

    exact = logits(torch.float32)
    return {
        "float16 against float32": max(map(cache_check.gap, logits(torch.float16), exact)),
        "bfloat16 against float32": max(map(cache_check.gap, logits(torch.bfloat16), exact)),
        "a state with 16 tokens too many, at its least": min(map(cache_check.gap, logits(torch.float32, 16), exact)),
    }


def measure(setup: Setup) -> str:
    model, starts = setup.model("hybrid"), {}
    for name, engine_args in _SCHEDULERS.items():
        log(f"a start with {name}")
        # A new process, so that each start imports vLLM.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            starts[name] = process.submit(_start, model, engine_args).result()
    rows = [(name, f"{gap:.1%}") for name, (gap, _, _) in starts.items()]
    rows += [(name, f"{gap:.1%}") for name, gap in _in_plain_transformers(releases.download()).items()]
    _, check, whole = starts["Sayso's scheduler"]
    cost = f"The check took {check:.1f} s of a start of {whole:.0f} s, which is {check / whole:.1%}."
    method = setup.describe("hybrid", "one run")
    return f"{page.table(('what is compared', 'gap'), rows)}\n\n{cost}\n\n{method}"
