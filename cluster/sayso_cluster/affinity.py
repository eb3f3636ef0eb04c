"""Which replica a request goes to. Pure functions, the same in every gateway."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from sayso.decision import Request, as_text

# Below this many bytes a state is cheap to compute again, and its opening says little about it.
MIN_OPENING = 256
# A replica is passed over when its load is above the mean by both this factor and this many tokens.
LOAD_FACTOR = 1.25
LOAD_SLACK = 2048

_BYTES_PER_TOKEN = 4
_TOKENS_PER_QUESTION = 25
_TOKENS_PER_OPTION = 3


@dataclass(frozen=True, slots=True)
class Affinity:
    # The hash that picks the home replica, and the one that orders the others.
    home: bytes
    state: bytes
    # Estimates: gateways have no tokenizer.
    state_tokens: int
    question_tokens: int


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()


def _opening(state: bytes) -> bytes:
    """The first 4^k bytes, for the largest k that fits: it stays the same while a transcript grows."""
    return state if len(state) < MIN_OPENING else state[: 4 ** ((len(state).bit_length() - 1) // 2)]


def affinity(request: Request) -> Affinity:
    state = as_text(request.state).encode()
    if request.cache_key:
        home = whole = _digest(b"key\0" + request.cache_key.encode())
    else:
        home, whole = _digest(_opening(state)), _digest(state)
    question_tokens = sum(
        _TOKENS_PER_QUESTION
        + _TOKENS_PER_OPTION * len(question.options)
        + len(str((question.instructions, question.options))) // _BYTES_PER_TOKEN
        for question in request.questions
    )
    return Affinity(home, whole, len(state) // _BYTES_PER_TOKEN, question_tokens)


def order(key: Affinity, replicas: Iterable[str]) -> Iterator[str]:
    """Rendezvous hashing: a replica that joins or leaves moves only the states that it gains or had."""
    others = list(replicas)
    home = max(others, key=lambda replica: _digest(key.home + replica.encode()))
    yield home
    others.remove(home)
    yield from sorted(others, key=lambda replica: _digest(key.state + replica.encode()), reverse=True)


def choose(key: Affinity, loads: Mapping[str, int]) -> str:
    """The first replica in the state's order that is not loaded well above the mean."""
    mean = sum(loads.values()) / len(loads)
    # Going elsewhere means computing the state again, so a longer state waits longer for its home.
    bound = max(LOAD_FACTOR * mean, mean + LOAD_SLACK + key.state_tokens)
    return next(replica for replica in order(key, loads) if loads[replica] <= bound)
