"""Clients of the official SDK that keep asking while a cluster is harmed. Each answer is held to the oracle."""

import functools
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import httpx
import typesafe_sdk

from tests import samples
from tests.oracle import FLOAT32, agrees, vector

QUESTIONS = {"late": samples.noul(), "topic": samples.choice(3), "urgency": samples.score()}
STATES = [samples.words(20 + 5 * seed, seed) for seed in range(16)]


@dataclass
class Tally:
    """The time that each call took, the errors that the SDK raised, and the states that got a wrong answer."""

    seconds: list[float] = field(default_factory=list)
    errors: list[Exception] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)

    @property
    def problems(self):
        failed = (f"{error!r} at {error.__notes__[-1]}" for error in self.errors)
        return [*failed, *(f"a wrong answer about {state[:40]!r}" for state in self.wrong)]

    def __str__(self):
        slowest = max(self.seconds, default=0)
        return f"{len(self.seconds)} calls, {len(self.errors)} failed, {len(self.wrong)} wrong, slowest {slowest:.1f} s"


class Traffic:
    def __init__(self, oracle):
        self.expected = functools.cache(lambda state: {n: oracle.probabilities(state, q) for n, q in QUESTIONS.items()})
        for state in STATES:
            self.expected(state)

    @contextmanager
    def asking(self, url, key="any", *, clients=4, next_state=lambda: random.choice(STATES), pause=0.5):
        """Yields a Tally, which is complete when the block ends. Every other client connects anew for each call."""
        tally, stop = Tally(), threading.Event()

        def ask_until_stopped(number):
            headers = {"connection": "close"} if number % 2 else {}
            # The timeout and the retries are the SDK's own.
            with typesafe_sdk.TypeSafeClient(base_url=url, api_key=key, headers=headers) as client:
                while not stop.wait(pause):
                    self.ask(client, next_state(), tally)

        with ThreadPoolExecutor(clients) as pool:
            running = [pool.submit(ask_until_stopped, number) for number in range(clients)]
            try:
                yield tally
            finally:
                stop.set()
        for client in running:
            client.result()

    def ask(self, client, state, tally):
        began = time.monotonic()
        try:
            answers = client.system_one(state=state, questions=QUESTIONS).answers
        except typesafe_sdk.TypeSafeError as error:
            error.add_note(time.strftime("%X"))
            tally.errors.append(error)
            return
        finally:
            tally.seconds.append(time.monotonic() - began)
        if not all(agrees(vector(answers[name]), p, FLOAT32) for name, p in self.expected(state).items()):
            tally.wrong.append(state)


@contextmanager
def keeping_gateways_busy(url, key="any"):
    """Sends requests that cost a gateway much and a replica nothing: only the last of their many questions is bad."""
    questions = {str(number): samples.choice(5) for number in range(1000)} | {"last": {"type": "unknown"}}
    body, stop = json.dumps({"state": "A box.", "questions": questions}), threading.Event()

    def send_until_stopped():
        with httpx.Client(headers={"authorization": f"Bearer {key}"}, timeout=60, trust_env=False) as client:
            while not stop.is_set():
                assert client.post(f"{url}/v1/systemone", content=body).status_code == 422

    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(send_until_stopped) for _ in range(2)]
        try:
            yield
        finally:
            stop.set()
    for client in running:
        client.result()
