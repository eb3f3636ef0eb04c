"""Inside one replica: preparing prompts, the transformers engine, and how costs grow."""

import asyncio
import time
import tracemalloc
from collections.abc import Callable
from statistics import median

from benchmarks import page
from benchmarks.instant import InstantEngine, replica_on
from benchmarks.setup import Setup, log
from benchmarks.whole import WholePrompts
from sayso import Decider
from sayso.bench.workloads import Item, Shape, generate
from sayso.core.decision import Request
from sayso.core.questions import Query, validate
from sayso.operation.settings import ModelSettings
from sayso.runtime.scheduler.limits import Limits
from tests import releases


def _items(questions: int, words: int, count: int) -> list[Item]:
    return list(generate("unique", Shape(questions, min_words=words, max_words=words), f"{questions} {words}", count))


def _request(item: Item) -> Request:
    return validate(Query, {"state": item.state, "questions": item.questions}).to_request()


def _seconds(work: Callable[[Item], object], item: Item) -> float:
    began = time.perf_counter()
    work(item)
    return time.perf_counter() - began


def _race(what: str, ours: Callable[[Item], object], plain: Callable[[Item], object], items: list[Item]) -> tuple:
    """The first item warms both up."""
    log(what)
    _, *pairs = [(_seconds(ours, item), _seconds(plain, item)) for item in items]
    times = (f"{1000 * median(column):,.0f}" for column in zip(*pairs, strict=True))
    return (what, *times, f"{median(b / a for a, b in pairs):.1f}×")


def _preparation(setup: Setup) -> tuple:
    whole = WholePrompts(releases.download())
    return _race(
        "preparing 64 questions on 8,000 tokens; each prompt tokenized whole",
        lambda item: whole.checkpoint.prompts(_request(item)),
        lambda item: whole.prompts(_request(item)),
        _items(64, 8000, setup.repeats + 1),
    )


def _transformers(setup: Setup, model: object, name: str) -> tuple:
    from tests.oracle import Oracle

    oracle = Oracle(model)
    with Decider(model, engine="transformers", device="cpu", dtype="float32") as decider:
        return _race(
            f"transformers engine, {name}, 8 questions on 1,000 tokens; the oracle's loop",
            lambda item: decider.decide(item.state, item.questions),
            lambda item: [oracle.probabilities(item.state, question) for question in item.questions.values()],
            _items(8, 1000, setup.repeats + 1),
        )


def _growth(setup: Setup) -> str:
    replica = replica_on(InstantEngine(), ModelSettings(model=str(releases.download()), repeat_cache_mib=0), Limits())
    rows = []
    with asyncio.Runner() as runner:

        def decide(item: Item) -> None:
            runner.run(replica.decide(_request(item)))

        def cost(questions: int, words: int) -> tuple[float, int]:
            items = _items(questions, words, 10 * setup.repeats)
            seconds = median(_seconds(decide, item) for item in items)
            tracemalloc.start()
            decide(items[0])
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return seconds, peak

        base = cost(100, 800)
        for what, larger in (("100 to 1,000 questions", cost(1000, 800)), ("800 to 8,000 tokens", cost(100, 8000))):
            rows.append((what, *(f"{large / small:.1f}×" for large, small in zip(larger, base, strict=True))))
    return page.table(("growth, with an engine that takes no time", "time", "peak Python memory"), rows)


def measure(setup: Setup) -> str:
    rows = [_preparation(setup), _transformers(setup, releases.download(), "SmolLM2-135M")]
    if not setup.gpus and not setup.named["hybrid"]:
        rows.append(_transformers(setup, setup.model("hybrid"), "the hybrid model"))
    table = page.table(("the work; the plain way to do it", "Sayso, ms", "plain, ms", "faster by"), rows)
    return f"{table}\n\n{_growth(setup)}\n\n{setup.describe()}"
