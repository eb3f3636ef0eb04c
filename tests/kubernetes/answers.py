"""Single requests that are held to the oracle, and a calibration file that is too large for a release."""

import hashlib

from scipy.special import softmax

from tests.fitting.parts import file_for, fit_for, wide
from tests.oracle import FLOAT32, agrees, assert_agrees, vector
from tests.traffic import QUESTIONS, STATES

TEMPERATURES = (2, 3)
LEARNED = {f"wide{count}": wide(count) for count in range(248, 256)}
FEATURES = 256


def ask(release, oracle, state, model="jev-latest", key=None):
    """Makes one try, and returns the reply. If that has answers, they are right."""
    reply = release.request("/v1/systemone", {"model": model, "state": state, "questions": QUESTIONS}, key)
    if reply and reply.is_success:
        for name, answer in reply.json()["answers"].items():
            assert_agrees(answer, oracle.probabilities(state, QUESTIONS[name]), FLOAT32)
    return reply


class LargeFits:
    """Has a file in the bucket for each temperature. `urls` gives each one's URL and hash."""

    def __init__(self, release, oracle, checkpoint):
        self.release, self.urls = release, {}
        for temperature in TEMPERATURES:
            fits = [fit_for(name, question, FEATURES, temperature=temperature) for name, question in LEARNED.items()]
            content = file_for(checkpoint, *fits).encode()
            # That is the most that a ConfigMap or a Secret holds.
            assert len(content) > 2**20
            release.bucket.client.put_object(Bucket="models", Key=f"fits-{temperature}.json", Body=content)
            self.urls[temperature] = f"s3://models/fits-{temperature}.json#sha256={hashlib.sha256(content).hexdigest()}"
        self.question = LEARNED[fits[-1].question]
        self.logits = {state: fits[-1].head.matrix() @ oracle.features(state) for state in STATES}

    def in_use(self):
        """Returns each replica's temperature. Every answer must be the learned head's at one of the two."""
        found = {}
        for state, logits in self.logits.items():
            body = {"model": "jev-latest", "state": state, "questions": {"q": self.question}}
            reply = self.release.request("/v1/systemone", body)
            assert reply is not None and reply.is_success, reply and reply.text
            answer = vector(reply.json()["answers"]["q"])
            [temperature] = [each for each in TEMPERATURES if agrees(answer, softmax(logits / each), FLOAT32)]
            found[reply.headers["x-sayso-replica"]] = temperature
        return found
