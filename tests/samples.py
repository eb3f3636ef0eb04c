"""States and questions for tests."""

import random

# Each is one token after a space.
WORDS = "order late broken refund parcel box wet invoice card bank help please today never again slow".split()  # noqa: SIM905
WIDTHS = [2, 128, 129, 255]


def words(count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def noul(instructions="Is this a complaint?", **more):
    return {"type": "noul", "instructions": instructions, **more}


def choice(count, instructions="Which fits best?"):
    names = [f"{first} {second}" for first in WORDS for second in WORDS] + ["one more"]
    return {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(names[:count])}


def score(levels=("low", "medium", "high")):
    return {"type": "score", "instructions": "How urgent is it?", "criteria": list(levels)}


def mixed():
    return {
        "plain": noul(),
        "one side": noul("Is the writer upset?", criteria={"true": {"means": "angry or sad"}}),
        "team": {"type": "choice", "criteria": {"billing": "Charges", "shipping": None, "other": ""}},
        "urgency": score(["low", {"level": "medium"}, ["high", "très"]]),
    }


def short_questions(count, seed):
    """Different from their first word on, and about 40 tokens each in a JADE prompt."""
    return {f"q{i}": noul(f"{WORDS[i % len(WORDS)]} {words(3, f'{seed} {i}')}?") for i in range(count)}
