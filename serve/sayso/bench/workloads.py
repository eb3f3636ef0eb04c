"""Seeded streams of requests. No question is ever asked twice, so a repeat cache cannot flatter a result."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from sayso.core.decision import MAX_OPTIONS

# After a space, each is one token in every tokenizer that we know of, so lengths in words are close to tokens.
WORDS = (  # noqa: SIM905
    "order late broken price box wet card bank help please today never again slow fast good bad new old "
    "call send wait open close door road city team work time day week year home shop food water light "
    "phone book page name plan cost pay check move stop start read write find keep show tell ask need want"
).split()
# With a chat template around it, a question is about 40 tokens.
QUESTION_WORDS = 28
TURN_WORDS = (40, 160)
RUBRIC_WORDS = 600
RUBRIC_STATE_WORDS = 40
ZIPF_EXPONENT = 1.2


@dataclass(frozen=True, slots=True)
class Shape:
    # With None, each workload uses its own number.
    questions: int | None = None
    # The number of distinct states, in the workloads that repeat them.
    states: int = 64
    min_words: int = 200
    max_words: int = 2000


@dataclass(frozen=True, slots=True)
class Item:
    state: str
    questions: dict[str, Any]
    # How many of the state's first words an earlier request had too, so that a perfect cache would hold them.
    known_words: int = 0


class _Writer:
    def __init__(self, shape: Shape, seed: str) -> None:
        self.shape = shape
        self.random = random.Random(seed)

    def words(self, count: int) -> str:
        return " ".join(self.random.choices(WORDS, k=count))

    def state(self) -> str:
        return self.words(self.random.randint(self.shape.min_words, self.shape.max_words))

    def nouls(self, count: int) -> dict[str, Any]:
        return {f"q{i}": {"type": "noul", "instructions": f"{self.words(QUESTION_WORDS)}?"} for i in range(count)}


def word_count(text: str) -> int:
    return text.count(" ") + 1


def _unique(w: _Writer) -> Iterator[Item]:
    while True:
        yield Item(w.state(), w.nouls(w.shape.questions or 8))


def _returning(w: _Writer, states: list[str], weights: list[float] | None = None, shared: int = 0) -> Iterator[Item]:
    """Each visit has one question or several. All of `states` begin with the same `shared` words."""
    seen: set[int] = set()
    cumulative = list(itertools.accumulate(weights)) if weights else None
    while True:
        [index] = w.random.choices(range(len(states)), cum_weights=cumulative)
        known = shared if seen else 0
        if index in seen:
            known = word_count(states[index])
        seen.add(index)
        yield Item(states[index], w.nouls(1) if w.random.random() < 0.5 else w.nouls(w.shape.questions or 4), known)


def _revisit(w: _Writer) -> Iterator[Item]:
    return _returning(w, [w.state() for _ in range(w.shape.states)])


def _skewed(w: _Writer) -> Iterator[Item]:
    weights = [rank**-ZIPF_EXPONENT for rank in range(1, w.shape.states + 1)]
    return _returning(w, [w.state() for _ in weights], weights)


def _preamble(w: _Writer) -> Iterator[Item]:
    """The opening is half of the longest state, and each state's own part half of its usual length."""
    shared = max(1, w.shape.max_words // 2)
    opening = w.words(shared)
    own = [w.words(max(1, word_count(w.state()) // 2)) for _ in range(w.shape.states)]
    return _returning(w, [f"{opening} {part}" for part in own], shared=shared)


def _growing(w: _Writer) -> Iterator[Item]:
    transcripts = [""] * w.shape.states
    while True:
        index = w.random.randrange(len(transcripts))
        earlier, turn = transcripts[index], w.random.randint(*TURN_WORDS)
        if earlier and word_count(earlier) + turn <= w.shape.max_words:
            transcripts[index], known = f"{earlier} {w.words(turn)}", word_count(earlier)
        else:
            transcripts[index], known = w.words(w.shape.min_words), 0
        yield Item(transcripts[index], w.nouls(w.shape.questions or 1), known)


def _wide(w: _Writer) -> Iterator[Item]:
    names = [" ".join(pair) for pair in itertools.product(WORDS, repeat=2)]
    while True:
        questions = {
            name: noul | {"type": "choice", "criteria": dict.fromkeys(w.random.sample(names, MAX_OPTIONS))}
            for name, noul in w.nouls(w.shape.questions or 1).items()
        }
        yield Item(w.state(), questions)


def _rubric(w: _Writer) -> Iterator[Item]:
    """The one fixed question never repeats a prompt, because every state is new."""
    question = {"type": "score", "instructions": w.words(RUBRIC_WORDS), "criteria": ["poor", "fair", "good"]}
    while True:
        yield Item(w.words(RUBRIC_STATE_WORDS), {"q0": question})


WORKLOADS: dict[str, Callable[[_Writer], Iterator[Item]]] = {
    "unique": _unique,
    "revisit": _revisit,
    "growing": _growing,
    "preamble": _preamble,
    "skewed": _skewed,
    "wide": _wide,
    "rubric": _rubric,
}


def generate(workload: str, shape: Shape, seed: str, count: int) -> Iterator[Item]:
    return itertools.islice(WORKLOADS[workload](_Writer(shape, f"{workload} {seed}")), count)
