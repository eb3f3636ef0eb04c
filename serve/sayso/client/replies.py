"""Reads a server's reply as a decision. A server that is not Sayso need only give the probabilities."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter

from sayso.client.transport import NOT_SYSTEM_ONE, Reply
from sayso.core.answers import Answer, Decision, Features, answer, is_distribution
from sayso.core.decision import QUESTION_TYPES, Origin, Question, Usage, Verdict
from sayso.errors import BadReplyError, SaysoError

_ORIGIN = TypeAdapter(Origin)
_origin_in_header = lru_cache(256)(_ORIGIN.validate_json)


def read_reply(
    reply: Reply, questions: Sequence[Question], index: int | None = None
) -> Decision | Features | SaysoError:
    """A request without questions has asked for features. `index` is a state's position in a batch."""
    body, request_id = reply.body, reply.headers.get("x-typesafe-request-id")
    try:
        if index is None:
            origin = _origin_in_header(text) if (text := reply.headers.get("x-sayso-origin")) else None
            counts = reply.headers.get("x-sayso-computed-tokens"), reply.headers.get("x-sayso-cached-tokens")
        else:
            # With the position in it, the id alone tells feedback which state is meant.
            body, request_id = body["results"][index], request_id and f"{request_id}.{index}"
            origin = _ORIGIN.validate_python(body["x_origin"]) if body.get("x_origin") else None
            counts = body.get("x_computed_tokens"), body.get("x_cached_tokens")
        if not questions:
            return Features(list(map(float, body["features"])), origin)
        answers = {question.name: _answer(body, question) for question in questions}
        tokens, estimated = body.get("usage") or {}, body.get("x_estimated_options") or {}
        usage = Usage(*(int(n or 0) for n in (tokens.get("input_tokens"), tokens.get("output_tokens"), *counts)))
        return Decision(str(body.get("model") or ""), answers, usage, estimated, request_id, origin)
    except BadReplyError as error:
        return error
    except (TypeError, ValueError, AttributeError):
        return BadReplyError(NOT_SYSTEM_ONE)


def _answer(body: Any, question: Question) -> Answer:
    try:
        # vllm-srun puts its answers to sets apart from the others.
        found = body["sets" if question.kind == "set" and "sets" in body else "answers"][question.name]
        kind = found["type"] if question.saved else question.kind
        given = {"false": 1 - found["noul"], "true": found["noul"]} if kind == "noul" else found["probabilities"]
        if kind not in QUESTION_TYPES or not set(map(type, given.values())) <= {int, float}:
            raise ValueError
        if question.saved:
            # Only the answer shows which wording was asked.
            question = Question(question.name, kind, None, found["legend"] if kind == "score" else dict.fromkeys(given))
    except (LookupError, TypeError, AttributeError, ValueError):
        raise BadReplyError(f"The response has no probabilities for question {question.name!r}.") from None
    is_valid = all(0 <= p <= 1 for p in given.values()) if kind == "set" else is_distribution(list(given.values()))
    if given.keys() != question.options.keys() or not is_valid:
        raise BadReplyError(f"The probabilities for question {question.name!r} are not those of its options.")
    verdict = Verdict(*map(found.get, ("x_fit", "x_act", "x_model", "x_fit_id", "x_refer")))
    return answer(question, [given[option] for option in question.options], verdict)
