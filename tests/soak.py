"""`make soak`: faults under load on loopback. The official SDK asks, and each answer is held to the oracle."""

import argparse
import random
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import yaml

from tests import releases, samples
from tests.commands import ROOT, alive, free_port, listening
from tests.helm.chart import eventually
from tests.helm.kuberay import applied
from tests.oracle import Oracle
from tests.traffic import Tally, Traffic

RECOVERY_SECONDS = 400
PROMISED_SILENCE_SECONDS = 5


@dataclass
class Outcome:
    fault: str
    tally: Tally
    # The longest time without an answer. Only a fault in the proxy stops all answers, and only it may fail a call.
    silence: float | None

    @property
    def problems(self):
        return self.tally.problems if self.silence is None else self.tally.wrong

    def __str__(self):
        silence = "" if self.silence is None else f" ({self.silence:.1f} s)"
        return f"{len(self.tally.problems)}/{len(self.tally.seconds)}{silence}"


class Soak:
    def __init__(self, server, config):
        self.server, self.config = server, config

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
        harm(replica)
        self.until_two_answer(new=1, old=old)
        assert alive(family) == [], f"orphans: {[process.cmdline() for process in alive(family)]}"

    def kill_a_replica(self):
        self.replace(psutil.Process.kill)

    def freeze_a_replica(self):
        self.replace(psutil.Process.suspend)

    def kill_an_engine(self):
        self.replace(lambda replica: engine_core(replica).kill())

    def freeze_an_engine(self):
        self.replace(lambda replica: engine_core(replica).suspend())

    def pause_a_replica(self):
        """For longer than the SDK waits, and not until Ray replaces it."""
        replica = self.server.replicas()[0]
        replica.suspend()
        time.sleep(12)
        replica.resume()
        self.until_two_answer(new=2)

    def kill(self, title):
        before = self.server.named(title)
        before[0].kill()
        eventually(lambda: set(self.server.named(title)) - set(before), lambda: f"no new {title}")
        time.sleep(5)

    def kill_a_gateway(self):
        self.kill("ServeReplica:sayso:gateway")

    def kill_the_controller(self):
        replicas = self.server.replicas()
        self.kill("ServeController")
        time.sleep(10)
        assert alive(replicas) == replicas

    def harm_and_time(self, title, harm):
        """Returns the longest time without an answer, until the process has been gone for 10 s."""
        process = max((p for p in alive(self.server.descendants()) if p.name().startswith(title)), key=lambda p: p.pid)
        harm(process)
        began = answered = last_seen = time.monotonic()
        longest = 0
        body = {"model": "jev-latest", "state": "A box.", "questions": {"q": samples.noul()}}
        with httpx.Client(base_url=self.server.url, headers={"connection": "close"}, trust_env=False) as client:
            while (now := time.monotonic()) < last_seen + 10 or now > answered + 1:
                assert now < began + RECOVERY_SECONDS, f"{title} was not replaced"
                last_seen = now if alive([process]) else last_seen
                with suppress(httpx.TransportError):
                    reply = client.post("/v1/systemone", json=body, timeout=0.5)
                    assert reply.status_code in (200, 503), reply.text
                    if reply.is_success:
                        longest, answered = max(longest, time.monotonic() - answered), time.monotonic()
                time.sleep(0.1)
        return longest

    def kill_the_proxy(self):
        return self.harm_and_time("ray::ProxyActor", psutil.Process.kill)

    def freeze_the_proxy(self):
        return self.harm_and_time("ray::ProxyActor", psutil.Process.suspend)

    def kill_haproxy(self):
        return self.harm_and_time("haproxy", psutil.Process.kill)

    def freeze_haproxy(self):
        return self.harm_and_time("haproxy", psutil.Process.suspend)

    def kill_its_manager(self):
        return self.harm_and_time("ray::HAProxy", psutil.Process.kill)

    def freeze_its_manager(self):
        return self.harm_and_time("ray::HAProxy", psutil.Process.suspend)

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


PROXY = (Soak.kill_the_proxy, Soak.freeze_the_proxy)
HAPROXY = (Soak.kill_haproxy, Soak.freeze_haproxy, Soak.kill_its_manager, Soak.freeze_its_manager)
SHORT = (
    Soak.pause_a_replica,
    Soak.kill_a_gateway,
    Soak.kill_the_controller,
    Soak.kill_a_replica,
    Soak.freeze_a_replica,
)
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
    traffic, outcomes = Traffic(oracle), []
    with cluster(model, engine, haproxy) as (server, config):
        for fault in faults:
            with traffic.asking(server.url) as tally:
                time.sleep(2)
                silence = fault(Soak(server, config))
            name = fault.__name__.replace("_", " ").replace("haproxy", "HAProxy")
            outcomes.append(outcome := Outcome(name, tally, silence))
            print(name, outcome, *tally.problems[:3], sep="; ", file=sys.stderr, flush=True)
    return outcomes


def main():
    from benchmarks import page
    from benchmarks.setup import Setup

    argparse.ArgumentParser("make soak", description=__doc__).parse_args()
    columns, outcomes = {}, []
    with tempfile.TemporaryDirectory() as folder:
        model = releases.tiny_llama(Path(folder))
        for mode, haproxy, faults in (("HAProxy mode", True, HAPROXY), ("Ray's proxy", False, PROXY)):
            found = run(model, Oracle(model), (*faults, *FULL), engine="vllm", haproxy=haproxy)
            columns[mode] = {outcome.fault: outcome for outcome in found}
            outcomes += found
    names = dict.fromkeys(outcome.fault for outcome in outcomes)
    rows = [(name, *(column.get(name, "") for column in columns.values())) for name in names]
    print(figures := f"{page.table(('fault', *columns), rows)}\n\n{Setup(1, {}).describe(method='one run')}")
    page.write("soak", figures)
    sys.exit(any(outcome.problems or (outcome.silence or 0) > PROMISED_SILENCE_SECONDS for outcome in outcomes))


if __name__ == "__main__":
    main()
