"""Which replica a request goes to. Pure functions, the same in every gateway."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from sayso.core.decision import Question, Request, bare_state

# Below this many bytes a state is cheap to compute again, and its opening says little about it.
MIN_OPENING = 256
# A replica is passed over only when its load is above the mean by this factor, and either
LOAD_FACTOR = 1.25
# by this many tokens plus so many times the state's length, because a copy costs work and cache,
LOAD_SLACK = 2048
COPY_WEIGHT = 4
# or with more tokens of questions about this one state than a copy of it would cost, and than this.
HOT_TOKENS = 512
# Among replicas that have a state, its home wins unless it has this many more tokens in flight.
HOME_ADVANTAGE = 128

_BYTES_PER_TOKEN = 4
_TOKENS_PER_QUESTION = 25
_TOKENS_PER_OPTION = 3
_PIXELS_PER_TOKEN = 1024
_MOST_IMAGE_TOKENS = 1600


@dataclass(frozen=True, slots=True)
class Affinity:
    # The hash that picks the home replica, and the one that orders the others.
    home: bytes
    state: bytes
    # Estimates: gateways have no tokenizer.
    state_tokens: int
    question_tokens: int
    # The model shares no work between prompts, so a state is no cheaper on one replica than on another.
    by_load: bool = False


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()


def _opening(state: bytes) -> bytes:
    """The first 4^k bytes, for the largest k that fits: it stays the same while a transcript grows."""
    return state if len(state) < MIN_OPENING else state[: 4 ** ((len(state).bit_length() - 1) // 2)]


def _tokens(question: Question) -> int:
    framing = _TOKENS_PER_QUESTION * question.count + _TOKENS_PER_OPTION * len(question.options)
    return framing + question.size // _BYTES_PER_TOKEN


def affinity(request: Request, *, shares_prefixes: bool = True) -> Affinity:
    state, digests = bare_state(request)
    tenant = request.tenant.encode()
    if request.cache_key:
        home = _digest(tenant + b"key\0" + request.cache_key.encode())
    else:
        home = _digest(b"".join([tenant, *digests[:1], _opening(state)]))
    whole = _digest(b"".join([tenant, *digests, state]))
    question_tokens = sum(map(_tokens, request.questions))
    image_tokens = sum(min(image.pixels // _PIXELS_PER_TOKEN, _MOST_IMAGE_TOKENS) for image in request.images)
    state_tokens = len(state) // _BYTES_PER_TOKEN + image_tokens
    if shares_prefixes:
        return Affinity(home, whole, state_tokens, question_tokens)
    prompts = sum(question.count for question in request.questions)
    return Affinity(home, whole, 0, question_tokens + state_tokens * prompts, by_load=True)


def order(key: Affinity, replicas: Iterable[str]) -> Iterator[str]:
    """Rendezvous hashing: a replica that joins or leaves moves only the states that it gains or had."""
    others = list(replicas)
    home = max(others, key=lambda replica: _digest(key.home + replica.encode()))
    yield home
    others.remove(home)
    yield from sorted(others, key=lambda replica: _digest(key.state + replica.encode()), reverse=True)


def choose(key: Affinity, loads: Mapping[str, int], holders: Mapping[str, int]) -> str:
    """The replica for a request.

    `loads` has every replica's tokens in flight. `holders` has the replicas that were sent this state lately,
    each with the tokens of the questions about it that are still there.
    """
    ranked = order(key, loads)
    if key.by_load:
        # A tie goes to the state's home, which may have an exact repeat's answer.
        return min(ranked, key=loads.__getitem__)
    home = next(ranked)
    best = min((home, *holders), key=lambda replica: loads[replica] + (replica != home) * HOME_ADVANTAGE)
    mean = sum(loads.values()) / len(loads)
    is_behind = loads[best] > mean + LOAD_SLACK + COPY_WEIGHT * key.state_tokens
    is_hot = holders.get(best, 0) > max(HOT_TOKENS, key.state_tokens)
    if loads[best] > LOAD_FACTOR * mean and (is_behind or is_hot):
        return next((replica for replica in ranked if loads[replica] <= mean), home)
    return best
