"""A fixed sample of a workload, which can be asked again and again in other words."""

import dataclasses
import random
from dataclasses import dataclass, field

from benchmarks.setup import Setup
from benchmarks.systems import Run, System
from sayso.bench.workloads import WORDS, Item, Shape, generate


@dataclass(frozen=True, slots=True)
class Case:
    workload: str
    requests: int
    questions: int | None = None
    states: int = 4
    concurrency: int = 4

    @property
    def name(self) -> str:
        return f"{self.workload}, {self.questions}" if self.questions else self.workload

    @property
    def has_new_states(self) -> bool:
        return self.workload in ("unique", "wide")

    def items(self, setup: Setup, seed: object) -> list[Item]:
        """Every seed gives the same lengths and visits, and states that no cache has seen."""
        other_word = dict(zip(WORDS, random.Random(f"{self.name} {seed}").sample(WORDS, len(WORDS)), strict=True))
        return [
            dataclasses.replace(item, state=" ".join(other_word[word] for word in item.state.split()))
            for item in self._sample(setup)
        ]

    def _sample(self, setup: Setup) -> list[Item]:
        shape, count = Shape(self.questions, self.states * setup.scale), self.requests * setup.scale
        if not self.has_new_states:
            return list(generate(self.workload, shape, f"{self.name} 0", count))
        # A few lengths that were drawn at random would stand badly for the range, so they are spread evenly over it.
        step = (shape.max_words - shape.min_words) / count
        lengths = [round(shape.min_words + (index + 0.5) * step) for index in range(count)]
        shapes = [dataclasses.replace(shape, min_words=length, max_words=length) for length in lengths]
        return [item for each in shapes for item in generate(self.workload, each, str(each), 1)]


@dataclass(eq=False)
class Asking:
    """A `ratios.Way` that asks one system a case. It keeps each run."""

    setup: Setup
    case: Case
    system: System
    runs: list[Run] = field(default_factory=list)

    def __call__(self, piece: int) -> tuple[int, float]:
        items = self.case.items(self.setup, piece)
        self.runs.append(self.system(items, self.case.concurrency * self.setup.scale))
        return len(items), self.runs[-1].seconds

    def mean(self, name: str) -> float:
        """Returns the mean of a field of the runs, for one request."""
        return sum(getattr(run, name) for run in self.runs) / (len(self.runs) * self.case.requests * self.setup.scale)
