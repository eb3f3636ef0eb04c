"""Ways to break a real reply, each with the reason that it must be refused for."""

import math

from hypothesis import strategies as st

NO_NUMBERS = [None, True, False, "-1", [-1], {}]
NO_LOGPROBS = [math.nan, math.inf, -math.inf, -9999.0, -9999, -3.4e38, 1e-6, 1, 10**400]
NO_ARRAYS = [None, [], {}, "x", 7]


def put(container, key, values, reason):
    return st.sampled_from(values).map(lambda value: (container, key, value, reason))


def logprobs(container, key):
    return put(container, key, NO_NUMBERS, "no number") | put(container, key, NO_LOGPROBS, "no logprob")


def of_vllm(reply, labels, vocabulary):
    """Each draw is a container in `reply`, a key, the value to put there, and the reason."""
    [choice] = reply["choices"]
    read, usage = choice["logprobs"], reply["usage"]
    [top], [sampled], [sampled_logprob] = read["top_logprobs"], read["tokens"], read["token_logprobs"]
    others = [name for name in top if name != sampled]
    malformed = [
        "A",
        "token_id:",
        "token_id:-1",
        "token_id:07",
        "token_id:1.0",
        "token_id: 7",
        "token_id:\u0667",
        "token_id:7\n",
    ]
    without = [{name: v for name, v in top.items() if name != f"token_id:{label}"} for label in labels]
    return st.one_of(
        put(reply, "choices", [*NO_ARRAYS, [choice, choice]], "length 1"),
        put(choice, "logprobs", [None, [], {}], "lacks tokens"),
        *(
            put(read, name, [*NO_ARRAYS, read[name] * 2], "length 1")
            for name in ("tokens", "token_logprobs", "top_logprobs")
        ),
        put(read["top_logprobs"], 0, [None, [], "x"], "no map"),
        put(read["top_logprobs"], 0, without, "no number for the token|not that of its entry"),
        put(read["tokens"], 0, [*malformed, 7, None], "placeholder"),
        st.sampled_from(malformed).map(lambda name: (top, name, -30.0, "placeholder")),
        st.integers(vocabulary, 10**9).map(lambda token: (top, f"token_id:{token}", -30.0, "outside the vocabulary")),
        put(read["tokens"], 0, [f"token_id:{vocabulary}"], "outside the vocabulary"),
        put(read["tokens"], 0, others, "not that of its entry"),
        st.sampled_from(list(top)).flatmap(lambda name: logprobs(top, name)),
        logprobs(read["token_logprobs"], 0),
        put(read["token_logprobs"], 0, [sampled_logprob - 1e-6, sampled_logprob - 1], "not that of its entry"),
        st.sampled_from(others).map(lambda name: (top, name, 0.0, "more than 1")),
        put(usage, "prompt_tokens", [usage["prompt_tokens"] - 1, usage["prompt_tokens"] + 1], "tokens of a prompt"),
        put(usage["prompt_tokens_details"], "cached_tokens", [-1, True, 10**6, None], "no count"),
    )


def of_llama(reply, labels, vocabulary):
    [step] = reply["completion_probabilities"]
    top = step["top_logprobs"]
    entries = st.sampled_from(top[1:])
    no_tokens = [-1, vocabulary, 2**40, True, 7.0, "7", None]
    return st.one_of(
        put(reply, "completion_probabilities", [*NO_ARRAYS, [step, step]], "length 1"),
        put(step, "top_logprobs", [None, {}, "x"], "no array"),
        put(step, "top_logprobs", [[], top[1:]], "not that of its entry"),
        put(step, "top_logprobs", [[*top, top[-1]], [top[0], *top]], "twice"),
        put(top, 1, [None, {}, {"id": 7}, [7, -1]], "lacks"),
        put(step, "id", no_tokens, "outside the vocabulary"),
        entries.flatmap(lambda entry: put(entry, "id", no_tokens, "outside the vocabulary")),
        entries.flatmap(lambda entry: logprobs(entry, "logprob")),
        entries.map(lambda entry: (entry, "logprob", 0.0, "more than 1")),
        logprobs(step, "logprob"),
        put(step, "logprob", [step["logprob"] - 1e-6], "not that of its entry"),
        put(reply, "truncated", [True], "cut the prompt"),
        put(reply, "tokens_evaluated", [reply["tokens_evaluated"] - 1], "tokens of a prompt"),
        put(reply["timings"], "prompt_n", [-1, None, 1.5], "no count"),
    )
