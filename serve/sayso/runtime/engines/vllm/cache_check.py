"""At the start, proves that answers from vLLM's cache are those of the same prompts without it.

A hybrid model resumes from a snapshot of its recurrent layers. One that was kept at a wrong position gives plausible
wrong answers, and where snapshots are taken depends on the hardware and on `plugins/scheduler.py`.
"""

import asyncio
import random
import secrets
import statistics
from typing import Any

from sayso.errors import EngineError
from sayso.runtime.checkpoint import Weights
from sayso.runtime.engines.base import Vocabulary
from sayso.runtime.engines.vllm.block_cache import BlockCacheEngine
from sayso.runtime.engines.vllm.plugins.scheduler import SECOND_SNAPSHOT_BLOCKS
from sayso.runtime.prompts import Prefix, Prompt

# By dtype, the largest gap that rounding explains. docs/benchmarks.md has the measurements behind these.
TOLERANCES = {"float32": 0.02, "float16": 0.05, "bfloat16": 0.1, "quantized": 0.25}
# A short question, because a recurrent layer forgets a wrong start within a longer one.
QUESTION = " Late?"
_THINGS = ("lamp", "chair", "kettle", "printer", "jacket", "bicycle", "mirror", "ladder")
_EVENTS = ("arrived broken", "was sent back", "is still missing", "came on time", "was paid twice", "got wet")
_PLAIN_CACHES = ("auto", "float16", "bfloat16")
_WITHOUT_OUR_SCHEDULER = 'To turn off what Sayso changes in that cache, put "scheduler_cls": null in engine_args.'
_WITHOUT_THE_CACHE = 'To turn the cache off, put "enable_prefix_caching": false in engine_args.'


async def check(engine: BlockCacheEngine, weights: Weights, vocabulary: Vocabulary, config: Any, device: str) -> None:
    """Raises `EngineError` if two answers are further apart than rounding explains. `config` is vLLM's."""
    # Sayso changes only a hybrid model's cache, and on a CPU, checking another model would slow its start.
    if not config.cache_config.enable_prefix_caching or not (engine.snapshot_unit or device == "cuda"):
        return
    is_quantized = config.model_config.quantization or config.cache_config.cache_dtype not in _PLAIN_CACHES
    tolerance = TOLERANCES["quantized" if is_quantized else engine.precision.removeprefix("torch.")]
    remedy = _WITHOUT_OUR_SCHEDULER if config.scheduler_config.scheduler_cls else _WITHOUT_THE_CACHE
    for case, found in (await measure(engine, weights, vocabulary, device)).items():
        if found > tolerance:
            raise EngineError(
                f"vLLM's cache gives wrong answers here. For {case}, one question's logprobs changed by {found:.0%} "
                f"of their spread, and rounding explains at most {tolerance:.0%}. {remedy}"
            )


async def measure(engine: BlockCacheEngine, weights: Weights, vocabulary: Vocabulary, device: str) -> dict[str, float]:
    """Asks one question about a state as it grows. Returns, by case, the gap to the first answer at that length.

    A GPU also computes each length cold, and grows the state by several blocks. On a CPU that would multiply the cost.
    """
    question, labels = vocabulary.encode_trusted(QUESTION), weights.labels[: engine.max_labels]
    block, unit, is_fast = engine.block_size, engine.snapshot_unit or engine.block_size, device == "cuda"
    short, grown = max(block - unit, unit), block + unit
    # The case, the state's length, and whether the state stays in the cache.
    steps = [("a new state", short, True), ("a cached state", short, False)]
    if grown + len(question) < weights.context_limit:
        steps += [
            ("a question that crosses a block's end", block, False),
            ("a state that grows across a block's end", grown, True),
            ("a cached state that has grown", grown, False),
            ("a state that is cached up to a block's end", block, False),
            ("a cached state that another has grown from", short, False),
        ]
    # It is long enough to get a second snapshot, at its last whole block.
    long = (SECOND_SNAPSHOT_BLOCKS + 2) * block + unit
    if is_fast and long + len(question) < weights.context_limit:
        steps += [("a long state", long, True), ("a long state that is cached up to a block's end", long - unit, False)]
    longest = max(length for _, length, _ in steps)
    state = sample_state(vocabulary, min(longest, weights.context_limit - len(question) - 1))

    async def ask(length: int, salt: str, keep: bool) -> list[float]:
        prompt = Prompt(Prefix(state[:length], salt=salt), question, labels)
        output = await engine.complete(prompt, keep=length if keep else 0)
        return list(output.logprobs or output.values)

    # Nothing is cached under a new salt.
    lengths = {length for _, length, _ in steps} if is_fast else ()
    first = {length: await ask(length, secrets.token_hex(16), False) for length in lengths}
    gaps, salt = {}, secrets.token_hex(16)
    for case, length, keep in steps:
        # One prompt computes a new state. A second resumes from its snapshot in the very next step.
        answers = await asyncio.gather(*(ask(length, salt, keep) for _ in range(2 if keep else 1)))
        gaps[case] = max(gap(logprobs, first.setdefault(length, answers[0])) for logprobs in answers)
    return gaps


def sample_state(vocabulary: Vocabulary, tokens: int) -> list[int]:
    """Returns plain sentences that never repeat, so that no two positions leave the same snapshot."""
    draw = random.Random(0)
    sentences = (
        f"The {draw.choice(_THINGS)} of order {draw.randrange(100, 1000)} {draw.choice(_EVENTS)}."
        # Each has more than four tokens.
        for _ in range(tokens // 4 + 1)
    )
    return vocabulary.encode_trusted(" ".join(sentences))[:tokens]


def gap(logprobs: list[float], expected: list[float]) -> float:
    """Returns the standard deviation of the differences, over that of the expected logprobs.

    Rounding errors grow with the logits, so one tolerance then serves sharp and flat models alike.
    """
    differences = [a - b for a, b in zip(logprobs, expected, strict=True)]
    return statistics.pstdev(differences) / (statistics.pstdev(expected) or 1.0)
