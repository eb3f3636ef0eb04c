"""`sayso serve --replicas 1:3` under steps of load, on real Ray."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests import samples
from tests.commands import serving
from tests.helm.chart import eventually
from tests.traffic import keeping_gateways_busy

STATE_TOKENS = 3000
# Four such requests in flight call for two replicas, and eight for more than three.
TARGET = 2 * STATE_TOKENS + 400
PROBES = [f"ticket {index}" for index in range(90)]
FLAGS = ("--engine", "transformers", "--replicas", "1:3", "--target-tokens", TARGET, "--cache-gib", 0.05)
DELAYS = ("--scale-up-seconds", 2, "--scale-down-seconds", 20)


class Traffic:
    def __init__(self, client):
        self.client, self.responses, self.numbers = client, [], itertools.count()

    def ask(self, state):
        response = self.client.post("/v1/systemone", json={"state": state, "questions": {"q": samples.noul()}})
        self.responses.append(response)
        return response.headers.get("x-sayso-replica")

    @contextmanager
    def of(self, concurrency, tokens):
        """Keeps so many new states in flight, and yields the replicas that have answered them."""
        stop, seen = threading.Event(), set()

        def send():
            while not stop.is_set():
                seen.add(self.ask(samples.words(tokens, next(self.numbers))))

        with ThreadPoolExecutor(concurrency) as pool:
            senders = [pool.submit(send) for _ in range(concurrency)]
            try:
                yield seen
            finally:
                stop.set()
        for sender in senders:
            sender.result()

    def homes(self):
        return list(map(self.ask, PROBES))


def moves(before, after):
    return [(old, new) for old, new in zip(before, after, strict=True) if old != new]


@pytest.mark.long
def test_replicas_follow_the_load_up_and_down_with_no_failed_request_and_few_states_moved(llama):
    with (
        serving(llama, *FLAGS, *DELAYS) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client,
    ):
        traffic = Traffic(client)
        homes = traffic.homes()
        assert len(set(homes)) == 1

        for count, concurrency in ((2, 4), (3, 8)):
            with traffic.of(concurrency, STATE_TOKENS) as seen:
                eventually(lambda seen=seen, count=count: len(seen) >= count, server.log.read_text, seconds=240)
            before, homes = homes, traffic.homes()
            assert len(set(homes)) == count
            assert {new for _, new in moves(before, homes)} == set(homes) - set(before)
            # Four standard deviations: replicas' ids are random.
            assert len(moves(before, homes)) / len(PROBES) == pytest.approx(1 / count, abs=0.21)

        # Requests keep coming while the replicas leave.
        with traffic.of(1, 20):
            eventually(lambda: len(server.replicas()) == 1, server.log.read_text, seconds=240)
        before, homes = homes, traffic.homes()
        assert len(set(homes)) == 1
        assert not {old for old, _ in moves(before, homes)} & set(homes)
        assert {response.status_code for response in traffic.responses} == {200}


@pytest.mark.long
@pytest.mark.parametrize("mode", ["--no-haproxy", "--haproxy"])
def test_health_checks_neither_keep_the_last_replica_nor_wake_a_cluster_at_zero(llama, mode):
    with serving(llama, "--engine", "transformers", "--replicas", "0:1", "--scale-down-seconds", 5, mode) as server:

        def health():
            response = server.get("/health")
            assert response.status_code == 200
            return response.json()["status"]

        eventually(lambda: health() == "idle" and not server.replicas(), server.log.read_text, seconds=120)
        for _ in range(100):
            assert health() == "idle" and server.get("/v1/models").status_code == 200
            time.sleep(0.2)
        assert not server.replicas()
        eventually(lambda: server.ask("A box.", {"q": samples.noul()}).is_success, server.log.read_text, seconds=120)
        assert health() == "ok"


@pytest.mark.long
@pytest.mark.parametrize("mode", ["--no-haproxy", "--haproxy"])
def test_gateways_follow_the_load_up_and_down_with_no_failed_request(llama, mode):
    with serving(llama, "--engine", "transformers", "--max-gateways", 2, *DELAYS, mode) as server:

        def gateways():
            assert server.ask("A box.", {"q": samples.noul()}).status_code == 200
            return len(server.named("ServeReplica:sayso:gateway"))

        assert gateways() == 1
        with keeping_gateways_busy(server.url):
            eventually(lambda: gateways() == 2, server.log.read_text, seconds=90, period=1)
        eventually(lambda: gateways() == 1, server.log.read_text, seconds=120)
