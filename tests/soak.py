"""`make soak`: faults under load on loopback. The official SDK asks, and each answer is held to the oracle."""

import argparse
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import typesafe_sdk
import yaml

from tests import releases, samples
from tests.commands import ROOT, alive, free_port, listening
from tests.helm.chart import eventually
from tests.helm.kuberay import applied
from tests.oracle import FLOAT32, Oracle, agrees, vector

CLIENTS = 4
QUESTIONS = {"late": samples.noul(), "topic": samples.choice(3), "urgency": samples.score()}
RECOVERY_SECONDS = 400


@dataclass
class Tally:
    fault: str
    seconds: list[float] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    recovered_in: float = 0


class Soak:
    def __init__(self, server, config, expected):
        self.server, self.config, self.expected = server, config, expected
        self.tallies = [Tally("none")]

    def ask_until(self, stop, seed):
        draw = random.Random(seed)
        # With its own timeout and retries.
        with typesafe_sdk.TypeSafeClient(base_url=self.server.url, api_key="any") as client:
            while not stop.wait(0.5):
                state, began, problem = draw.choice(list(self.expected)), time.monotonic(), None
                try:
                    answers = client.system_one(state=state, questions=QUESTIONS).answers
                    if not all(agrees(vector(answers[name]), p, FLOAT32) for name, p in self.expected[state].items()):
                        problem = "a wrong answer"
                except Exception as error:
                    problem = repr(error)
                self.tallies[-1].seconds.append(time.monotonic() - began)
                self.tallies[-1].problems += [problem] if problem else []

    def named(self, title):
        found = []
        for process in alive(self.server.descendants()):
            with suppress(psutil.Error):
                found += [process] if title in " ".join(process.cmdline()) else []
        return found

    def answering(self):
        replies = [self.server.ask(f"box {random.random()}", {"q": samples.noul()}) for _ in range(8)]
        return {reply.headers["x-sayso-replica"] for reply in replies if reply.is_success}

    def until_two_answer(self, *, new, old=frozenset()):
        seen = set()

        def is_whole():
            seen.update(self.answering())
            time.sleep(2)
            return len(seen - old) >= new

        eventually(is_whole, lambda: f"only {seen - old} answer anew", RECOVERY_SECONDS)
        return seen

    def replace(self, harm):
        """Waits until another replica answers, and nothing of the harmed one is left."""
        old, replica = self.until_two_answer(new=2), self.server.replicas()[0]
        family = [replica, *replica.children(recursive=True)]
        began = time.monotonic()
        harm(replica)
        self.until_two_answer(new=1, old=old)
        assert alive(family) == [], f"orphans: {[process.cmdline() for process in alive(family)]}"
        return began

    def kill_a_replica(self):
        return self.replace(psutil.Process.kill)

    def freeze_a_replica(self):
        return self.replace(psutil.Process.suspend)

    def kill_an_engine(self):
        return self.replace(lambda replica: engine_core(replica).kill())

    def freeze_an_engine(self):
        return self.replace(lambda replica: engine_core(replica).suspend())

    def pause_a_replica(self):
        """For longer than the SDK waits, and not until Ray replaces it."""
        replica = self.server.replicas()[0]
        replica.suspend()
        time.sleep(12)
        replica.resume()
        self.until_two_answer(new=2)

    def kill(self, title):
        before = self.named(title)
        before[0].kill()
        eventually(lambda: set(self.named(title)) - set(before), lambda: f"no new {title}")
        time.sleep(5)

    def kill_a_gateway(self):
        self.kill("ServeReplica:sayso:gateway")

    def kill_the_controller(self):
        replicas = self.server.replicas()
        self.kill("ServeController")
        time.sleep(10)
        assert alive(replicas) == replicas

    def redeploy(self):
        old, config = self.until_two_answer(new=2), yaml.safe_load(self.config.read_text())
        family = [p for replica in self.server.replicas() for p in (replica, *replica.children(recursive=True))]
        config["applications"][0]["args"]["aliases"] = ["jev-*", "redeployed"]
        (draft := self.config.with_suffix(".new")).write_text(text := yaml.safe_dump(config))
        draft.replace(self.config)
        self.server.wait_for(applied(text), 2 * RECOVERY_SECONDS)
        self.until_two_answer(new=2, old=old)
        assert alive(family) == []


def engine_core(replica):
    return next(child for child in replica.children() if "EngineCore" in " ".join(child.cmdline()))


SHORT = (Soak.pause_a_replica, Soak.kill_a_gateway, Soak.kill_the_controller, Soak.kill_a_replica)
FULL = (
    *(Soak.kill_a_gateway, Soak.kill_the_controller, Soak.kill_a_replica, Soak.kill_an_engine),
    *(Soak.freeze_a_replica, Soak.freeze_an_engine, Soak.redeploy),
)


@contextmanager
def cluster(model, engine, haproxy):
    args = {"model": str(model), "engine": engine, "dtype": "float32", "cache_gib": 0.25, "context_limit": 1024}
    # The deadline is a GPU cluster's. Without the repeat cache, every request reaches an engine.
    args |= {"replicas": 2, "gateways": 2, "cpus_per_replica": 1, "deadline_seconds": 20, "repeat_cache_mib": 0}
    application = {"name": "sayso", "import_path": "sayso_cluster.app:build", "args": args}
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "serve.yaml")).write_text(yaml.safe_dump({"applications": [application]}))
        command = [sys.executable, "-m", "tests.helm.kuberay", config, free_port()]
        # As on a GPU, vLLM's engine process then runs the model itself.
        env = {"VLLM_ENABLE_V1_MULTIPROCESSING": 0} | ({"RAY_SERVE_ENABLE_HA_PROXY": 1} if haproxy else {})
        with listening(command, "Applied", ROOT, **env) as server:
            yield server, config


def run(model, oracle, faults, *, engine, haproxy):
    states = [samples.words(20 + 5 * seed, seed) for seed in range(16)]
    expected = {state: {name: oracle.probabilities(state, q) for name, q in QUESTIONS.items()} for state in states}
    with cluster(model, engine, haproxy) as (server, config), ThreadPoolExecutor(CLIENTS) as pool:
        soak, stop = Soak(server, config, expected), threading.Event()
        clients = [pool.submit(soak.ask_until, stop, seed) for seed in range(CLIENTS)]
        try:
            time.sleep(3)
            for fault in faults:
                soak.tallies.append(tally := Tally(fault.__name__.replace("_", " ")))
                began = time.monotonic()
                began = fault(soak) or began
                tally.recovered_in = time.monotonic() - began
                print(*row(tally), *tally.problems[:3], sep="; ", file=sys.stderr, flush=True)
        finally:
            stop.set()
        for client in clients:
            client.result()
    return soak.tallies


def row(tally):
    slowest = max(tally.seconds, default=0)
    return tally.fault, len(tally.seconds), len(tally.problems), f"{slowest:.1f}", f"{tally.recovered_in:.0f}"


def main():
    from benchmarks import page
    from benchmarks.setup import Setup

    parser = argparse.ArgumentParser("make soak", description=__doc__)
    parser.add_argument("--no-haproxy", action="store_true", help="Ray's default mode, in place of the chart's")
    haproxy = not parser.parse_args().no_haproxy
    with tempfile.TemporaryDirectory() as folder:
        model = releases.tiny_llama(Path(folder))
        tallies = run(model, Oracle(model), FULL, engine="vllm", haproxy=haproxy)
    headings = ("fault", "SDK calls", "failed or wrong", "slowest call, s", "watched for, s")
    setup, mode = Setup(1, {}), "HAProxy" if haproxy else "default"
    method = setup.describe().replace("medians of 1 runs", f"{setup.vllm}; {mode} mode; one run")
    print(figures := f"{page.table(headings, map(row, tallies[1:]))}\n\n{method}")
    page.write("soak", figures)
    sys.exit(any(tally.problems for tally in tallies))


if __name__ == "__main__":
    main()
