"""The internal request and result. Every API dialect translates to and from these.

They pass between gateway and replica, and have no slots because frozen slots pickle several times slower.
"""

import copy
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self, TypeVar

from sayso.errors import SaysoError

T = TypeVar("T")
Kind = Literal["noul", "choice", "score", "set"]
# To warm is to put the questions' state in the cache, and answer nothing. Features are what a learned fit reads of a
# state, so a request for them has no questions.
Operation = Literal["answer", "warm", "features"]
# Why an answer is not to be acted on: it is under its fit's threshold, or its state is unlike the fit's rows.
Referral = Literal["unsure", "unfamiliar"]
Content = str | dict[str, Any] | list[Any]

# These are the kinds that a prompt can ask. A set is asked as one noul for each of its options.
KINDS: tuple[Kind, ...] = ("noul", "choice", "score")
QUESTION_TYPES: tuple[Kind, ...] = (*KINDS, "set")
MAX_OPTIONS = 255
# A learned choice or set has no option in its prompt, and so may be wider.
MAX_LEARNED_OPTIONS = 4096
MAX_LEVELS = 10
# A set has the options whose probabilities are over this.
SET_CUT = 0.5
MAX_QUESTIONS = 4096
# This limits a whole request. Its questions' characters are counted first, so that too many are never tokenized.
MAX_TOKENS = 2**20
MAX_QUESTION_CHARACTERS = 4 * MAX_TOKENS
_PROBABILITY_CHARACTERS = 24
_NOUL_CHARACTERS = 64
_JSON = json.JSONEncoder(ensure_ascii=False)


def as_text(content: Content) -> str:
    """Returns text as it is, and anything else as JSON, the way the checkpoints were trained to read it."""
    return content if isinstance(content, str) else _JSON.encode(content)


def own_copy(content: T) -> T:
    """Returns content that a caller's later changes do not reach."""
    return copy.deepcopy(content) if isinstance(content, (dict, list)) else content


def is_made_up(name: str, kind: Kind) -> bool:
    """Says whether a dialect gives this name to questions that have none. Many different questions share such a name.

    JEV's dialect names a question after its kind, and OpenAI's and the reranking one after its position.
    """
    return (name == kind and kind in KINDS) or bool(re.fullmatch(r"(questions|documents)\[\d+\]", name))


@dataclass(frozen=True)
class Question:
    name: str
    kind: Kind
    instructions: Content | None
    # The options keep the request's order. A noul has "false" and then "true"; a score has "0", "1" and so on.
    options: dict[str, Content | None]
    # The name of a saved question. A model that has it answers its newest wording, and any other the wording above.
    saved: str | None = None

    @classmethod
    def by_name(cls, name: str, saved: str) -> Self:
        """Returns a question that has no wording, and so no options, until a replica looks it up."""
        return cls(name, "choice", None, {}, saved)

    @cached_property
    def sha256(self) -> str:
        """A hash of all that the model sees of it, in its order. Fits, suites and logs store this."""
        text = _JSON.encode([self.kind, self.instructions, self.options]) + "\n"
        return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()

    @cached_property
    def size(self) -> int:
        """About how many characters it has as JSON. A set is as large as its nouls together."""
        again = (self.count - 1) * (len(repr(self.instructions)) + _NOUL_CHARACTERS) if self.count > 1 else 0
        return len(repr([self.kind, self.instructions, self.options])) + again

    @property
    def count(self) -> int:
        """How many questions a model is asked for it, unless it is learned."""
        return len(self.options) if self.kind == "set" else 1

    @cached_property
    def echoed(self) -> int:
        """About how many characters an answer to it has."""
        texts = [as_text(level or "") for level in self.options.values()] if self.kind == "score" else self.options
        return _PROBABILITY_CHARACTERS * len(texts) + sum(map(len, texts))

    def named(self, name: str) -> Self:
        """Returns it under a name, for one more request. Its hash is worked out once, and travels with the copies."""
        renamed = object.__new__(type(self))
        vars(renamed).update(vars(self), name=name, sha256=self.sha256, size=self.size)
        return renamed

    def sent(self) -> str | dict[str, Any]:
        """Returns what stands for it in a System One request."""
        return self.saved or self.written()

    def written(self) -> dict[str, Any]:
        """Returns the question as a System One client writes it."""
        criteria = list(self.options.values()) if self.kind == "score" else self.options
        return {"type": self.kind, "instructions": self.instructions, "criteria": criteria}


@dataclass(frozen=True)
class Image:
    """An image file whose header has been checked."""

    # Error messages call it by this name.
    name: str
    # The text that stands for it in the state or in a question. Without one, it opens the state.
    placeholder: str | None
    data: bytes = field(repr=False)
    digest: bytes
    pixels: int


@dataclass(frozen=True)
class Request:
    state: Content
    questions: tuple[Question, ...]
    cache_key: str | None = None
    images: tuple[Image, ...] = ()
    operation: Operation = "answer"
    with_readouts: bool = False
    # Tenants share no cache entry.
    tenant: str = ""
    low_priority: bool = False
    # Another replica has refused it as full. It may use room that is free here, and may not wait for any.
    is_overflow: bool = False
    # A cascade has sent these questions on, because an earlier model was unsure of them.
    is_referred: bool = False
    # Its caller has to know whether a refusal is for the state or for the questions.
    in_batch: bool = False
    # The states that share its HTTP response. Only a replica knows how large the answers to a saved question are.
    batch_size: int = 1
    # If the request is traced: its gateway's span, in the form of a traceparent header.
    trace: str | None = None

    def changed(self, **fields: Any) -> Self:
        """Does what `dataclasses.replace` does, in a fifth of its time. It is called for each state."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **fields)
        return changed


def bare_state(request: Request) -> tuple[bytes, list[bytes]]:
    """Returns the state's text without its images' placeholders, and those images' digests in their order."""
    text = as_text(request.state)
    shown = sorted(
        (i for i in request.images if (i.placeholder or "") in text), key=lambda i: text.find(i.placeholder or "")
    )
    # Without a mention anywhere, an asset opens the state. Only the replica looks through the questions for one.
    shown = shown or list(request.images[:1])
    for image in shown:
        # The SDKs make up a new placeholder for the same picture.
        text = text.replace(image.placeholder, "") if image.placeholder else text
    return text.encode(), [image.digest for image in shown]


@dataclass(frozen=True)
class Usage:
    """Token counts of one request."""

    input_tokens: int
    """The state once, plus each question's own tokens."""
    output_tokens: int
    """One for each question."""
    computed_tokens: int
    """What the engine really computed, prefix request and all chunks included."""
    cached_tokens: int
    """The lengths of all the questions' whole prompts, less `computed_tokens`."""


@dataclass(frozen=True)
class Work:
    """What one request took, for the metrics."""

    preparation_seconds: float
    waiting_seconds: float
    engine_seconds: float
    chunks: int
    prefix_requests: int
    repeat_hits: int


@dataclass(frozen=True)
class Readout:
    """What one question's probabilities were made of, by option."""

    logprobs: list[float]
    bias: list[float]
    temperature: float
    # The engine left out some labels, so their logprobs are estimates. These are their options and their tokens.
    estimated: tuple[int, ...]
    estimated_tokens: tuple[int, ...]


@dataclass(frozen=True)
class Verdict:
    """Which fit made an answer and, if that fit has a threshold, whether the answer may be acted on."""

    fit: str | None = None
    act: bool | None = None
    # This is set only in a cascade, where one request's answers come from several models.
    model: str | None = None
    fit_id: str | None = None
    refer: Referral | None = None
    # For a question that was asked by name: the wording that was answered.
    question: Question | None = None


@dataclass(frozen=True)
class Origin:
    """What made a result, as the replica that answered describes itself. Results with equal hashes may be mixed."""

    model: str
    """The model's name, or a cascade's."""
    model_sha256: str | None
    """A hash of the model as it runs: its weights, prompt, precision and engine settings. A cascade has none."""
    calibration_sha256: str | None = None
    """A hash of the fits that it was serving, if there were any."""
    parts: tuple["Origin", ...] = ()
    """For a cascade, the origin of each model that took part, in order."""


@dataclass(frozen=True)
class Result:
    # One vector for each question, in the order of its options. A set's has each option's own probability.
    probabilities: tuple[list[float], ...]
    usage: Usage
    work: Work
    replica: str = "local"
    # The replica's own name for its model. While a change rolls out, the gateway's may be another.
    model: str | None = None
    format: str = ""
    shares_prefixes: bool = True
    # One for each question, if they were asked for or anything is estimated.
    readouts: tuple[Readout, ...] = ()
    # For each question of a request that only warms: its state's tokens, and how many of them were cached.
    warmed: tuple[tuple[int, int], ...] = ()
    # One for each vector of probabilities.
    verdicts: tuple[Verdict, ...] = ()
    features: Sequence[float] = ()
    # The hash of the calibration file that was in use.
    fits_sha256: str | None = None
    # For a cascade: each model's own result.
    parts: tuple["Result", ...] = ()
    # Only a replica sets this, so a cascade has it in its parts.
    origin: Origin | None = None

    @property
    def estimated_labels(self) -> int:
        return sum(len(readout.estimated_tokens) for readout in self.readouts)


# What became of one state of a batch.
Outcome = Result | SaysoError


@dataclass(frozen=True, slots=True, kw_only=True)
class Provenance:
    """Which files answer, and how they are read."""

    model: str
    revision: str | None
    release_id: str | None
    release_date: str
    base_model: str | None
    base_revision: str | None
    model_id: str
    weights_sha256: str | None = None
    # This is the hash in an `Origin`. It is known only once the model is loaded.
    model_sha256: str | None = None
    # The dtype that the model computes in. It too is known only then, and never for a remote server.
    precision: str | None = None
    tokenizer_revision: str
    prompt_sha256: str
    format: str
    engine: str
    temperature: float | dict[str, float]
    calibrated: bool
    calibration_sha256: str | None
    calibration_file_sha256: str | None = None
    fits: tuple[dict[str, Any], ...] = ()
    rotations: int
    prompt_layout: str = "state-first"
    context_limit_tokens: int
    max_options: int
    max_images: int
    # A noul here stands for a set too. The first release's client refuses a list that names one.
    supported_types: tuple[Kind, ...]
    untrained_types: tuple[Kind, ...]
    shares_prefixes: bool
    answers_jointly: bool = False
    # Sayso trained the model on some of a suite's rows.
    tuned: bool = False
    input_mode: str
    truncation: bool = False
    option_filtering: bool = False
