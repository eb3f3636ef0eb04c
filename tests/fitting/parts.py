"""Made-up tickets whose labels follow from their words, and calibration files with heads of random weights."""

import csv
import json
import random

import numpy

from sayso.core.questions import parse_questions
from sayso.runtime.calibration.file import Asked, Calibration, Fit, Head
from tests.tickets import invoke

TOPICS = {
    "billing": ["I was charged twice", "the invoice is wrong", "my card payment failed", "refund the fee"],
    "shipping": ["the parcel is late", "the courier lost my box", "track my delivery", "the package never came"],
    "account": ["I forgot my password", "change my login name", "my profile is locked", "reset my sign-in code"],
}
URGENCY = {"low": "No hurry at all.", "high": "This is an emergency, act now!"}
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Who handles this?", "criteria": dict.fromkeys([*TOPICS, "legal"])},
    "money": {"type": "noul", "instructions": "Is it about money?"},
    "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": list(URGENCY)},
}
ROWS = 240


def write_suite(folder):
    draw = random.Random(0)
    with (folder / "tickets.csv").open("w", newline="") as file:
        (writer := csv.writer(file)).writerow(["text", *QUESTIONS])
        for number in range(ROWS):
            team, urgency = draw.choice(list(TOPICS)), draw.choice(list(URGENCY))
            text = f"Ticket {number}: {draw.choice(TOPICS[team])}. {URGENCY[urgency]}"
            writer.writerow([text, team, team == "billing", urgency])
    (folder / "questions.json").write_text(json.dumps(QUESTIONS))
    invoke(f"suite build {folder}/tickets.csv --question {folder}/questions.json -o {folder}/suite")


def fit_for(name, question, features=0, **more):
    """With `features`, it is a learned fit."""
    [typed] = parse_questions({name: question})
    if features:
        weights = numpy.random.default_rng(list(name.encode())).normal(0, 0.3, (len(typed.options), features))
        more["head"] = Head.rounded(weights, numpy.zeros(len(weights)), numpy.zeros(features))
    asked = Asked(instructions=typed.instructions, options=typed.options)
    fields = {"question": name, "question_sha256": typed.sha256, "temperature": 2, "rows": 20, "asked": asked}
    return Fit(type=typed.kind, **fields | more)


def file_for(checkpoint, *fits):
    """Returns the text of a calibration file."""
    served = checkpoint.provenance("transformers")
    tie = {"model_id": served.model_id, "prompt_sha256": served.prompt_sha256, "rotations": served.rotations}
    tie["weights_sha256"] = checkpoint.weights.hashed().sha256
    return Calibration(format_version=2, model="m", **tie, fits=list(fits)).text().decode()


def wide(count):
    return {"type": "choice", "instructions": "Which?", "criteria": {f"option {at}": None for at in range(count)}}
