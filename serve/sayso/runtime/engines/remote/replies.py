"""Strict reading of what a vLLM server and a llama-server send back. No message quotes a reply's text."""

import re
from collections.abc import Iterable
from typing import Any

from sayso.errors import BadReplyError
from sayso.runtime.engines.replies import check_mass, logprob

_PLACEHOLDER = re.compile(r"token_id:(0|[1-9][0-9]{0,9})")
# llama-server adds up its softmax in float32, which loses entries below this. So they would show as excess mass.
_COUNTED_LOGPROB = -14.0


def read_vllm(body: Any, vocabulary: int, prompt_tokens: int) -> tuple[dict[int, float], int | None]:
    """Returns the logprobs by token, and the number of cached tokens if the server tells it."""
    logprobs = _field(_only(body, "choices"), "logprobs")
    sampled, value, top = (_only(logprobs, name) for name in ("tokens", "token_logprobs", "top_logprobs"))
    if not isinstance(top, dict):
        raise BadReplyError("The engine's top_logprobs is no map of tokens.")
    entries = _entries(((_token_id(name), entry) for name, entry in top.items()), vocabulary)
    _check_sampled(entries, _token_id(sampled), value, vocabulary)
    check_mass(entries.values())

    usage = _field(body, "usage")
    _check_length(_count(usage, "prompt_tokens"), prompt_tokens)
    if usage.get("prompt_tokens_details") is None:
        return entries, None
    return entries, _count(usage["prompt_tokens_details"], "cached_tokens", prompt_tokens)


def read_llama(body: Any, vocabulary: int, prompt_tokens: int | None, forced: int | None = None) -> dict[int, float]:
    """Returns the top logprobs by token. `prompt_tokens` is None where the server counts an image's tokens itself.

    A token that it was `forced` to sample may be outside them.
    """
    step = _only(body, "completion_probabilities")
    if not isinstance(top := _field(step, "top_logprobs"), list):
        raise BadReplyError("The engine's top_logprobs is no array.")
    entries = _entries(((_field(entry, "id"), _field(entry, "logprob")) for entry in top), vocabulary)
    sampled = _token(_field(step, "id"), vocabulary)
    if sampled != forced or sampled in entries or not entries:
        _check_sampled(entries, sampled, _field(step, "logprob"), vocabulary)
    check_mass(value for value in entries.values() if value > _COUNTED_LOGPROB)
    if body.get("truncated", False) is not False:
        raise BadReplyError("The engine has cut the prompt.")
    if prompt_tokens is not None:
        _check_length(_count(body, "tokens_evaluated"), prompt_tokens)
    return entries


def llama_computed(body: Any) -> int:
    return _count(_field(body, "timings"), "prompt_n")


def _field(value: Any, name: str) -> Any:
    if not isinstance(value, dict) or name not in value:
        raise BadReplyError(f"The engine's reply lacks {name}.")
    return value[name]


def _only(value: Any, name: str) -> Any:
    if not isinstance(values := _field(value, name), list) or len(values) != 1:
        raise BadReplyError(f"The engine's {name} should be an array of length 1, for the one token asked for.")
    return values[0]


def _count(value: Any, name: str, most: int = 2**31) -> int:
    count: int = _field(value, name)
    if type(count) is not int or not 0 <= count <= most:
        raise BadReplyError(f"The engine's {name} is no count of this prompt's tokens.")
    return count


def _check_length(read: int, sent: int) -> None:
    if read != sent:
        raise BadReplyError(f"The engine read {read} tokens of a prompt of {sent}.")


def _token_id(placeholder: Any) -> int:
    if not (isinstance(placeholder, str) and (match := _PLACEHOLDER.fullmatch(placeholder))):
        raise BadReplyError("The engine names a token by something other than a placeholder like token_id:7.")
    return int(match[1])


def _token(token: Any, vocabulary: int) -> int:
    if type(token) is not int or not 0 <= token < vocabulary:
        raise BadReplyError(f"The engine names a token outside the vocabulary of {vocabulary}.")
    return token


def _entries(pairs: Iterable[tuple[Any, Any]], vocabulary: int) -> dict[int, float]:
    entries: dict[int, float] = {}
    for token, value in pairs:
        if _token(token, vocabulary) in entries:
            raise BadReplyError(f"The engine names the token {token} twice.")
        entries[token] = logprob(value, token)
    return entries


def _check_sampled(entries: dict[int, float], token: int, value: Any, vocabulary: int) -> None:
    if entries.get(_token(token, vocabulary)) != logprob(value, token):
        raise BadReplyError(f"The logprob of the engine's sampled token, {token}, is not that of its entry.")
