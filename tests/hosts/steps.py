"""A head and two hosts that share no disk, while hosts come, go and fall silent. Each step also runs alone.

SAYSO_TEST_ENGINE chooses the engine.
"""

import json
import os
import secrets
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest

from sayso_cluster.head import SILENCE_SECONDS
from tests import samples
from tests.catalogs import tempered
from tests.commands import Server
from tests.e2e.checks import assert_only_loopback
from tests.fitting.parts import file_for, fit_for
from tests.helm.chart import eventually
from tests.hosts.network import DISK, three_hosts
from tests.oracle import FLOAT32, agrees, vector
from tests.traffic import QUESTIONS, Traffic

ENGINE = ("--engine", os.environ.get("SAYSO_TEST_ENGINE", "transformers"), "--dtype", "float32", "--cache-gib", 0.25)
# The SDK's traffic does not ask this question, so its answers have no fit.
FITTED = {"type": "noul", "instructions": "Does the customer want money back?"}
STATES = [samples.words(12, seed) for seed in range(100, 148)]
RECOVERY_SECONDS = 600
RATE = 5


class Cluster:
    def __init__(self, hosts, model, checkpoint, oracle):
        self.hosts, self.checkpoint, self.oracle, self.traffic = hosts, checkpoint, oracle, Traffic(oracle)
        self.head, self.a, self.b = hosts
        token = secrets.token_hex(32)
        for host in hosts:
            shutil.copytree(model, host.disk / "model")
            (host.disk / "token").write_text(token)
        self.write("keys", f"any rate=100000\nlimited rate={RATE}\n")
        self.fit(2)

    def write(self, name, text):
        """Only the head has the file."""
        (draft := self.head.disk / "draft").write_text(text)
        draft.replace(self.head.disk / name)

    def fit(self, temperature):
        self.temperature = temperature
        self.write("fits.json", file_for(self.checkpoint, fit_for("refund", FITTED, temperature=temperature)))

    def start(self, *args, first):
        network = ("--head", self.head.address, "--no-head-replicas", "--host", "0.0.0.0")
        self.head.run("serve", *args, *ENGINE, *network, "--api-keys-file", DISK / "keys")
        for host in first:
            self.join(host)
        for host in first:
            host.server.wait_for("Joined")
        self.head.server.wait_for("Sayso is serving")

    def join(self, host):
        return host.run("join", self.head.address)

    def is_joined(self, host):
        return host.server and host.server.process.poll() is None

    def ask(self, host, state, question):
        """Returns the reply, whose answer has been held to the oracle with the current fit."""
        reply = host.server.ask(state, {"q": question})
        assert reply.status_code == 200, reply.text
        assert self.is_right(reply, state, question), f"a wrong answer through {host.name}"
        return reply

    def is_right(self, reply, state, question):
        expected = tempered(self.oracle.probabilities(state, question), self.temperature if question is FITTED else 1)
        return agrees(vector(reply.json()["answers"]["q"]), expected, FLOAT32)

    def homes(self, host, question=QUESTIONS["late"], states=STATES):
        return {state: self.ask(host, state, question).headers["x-sayso-replica"] for state in states}

    def answering(self, host):
        with suppress(httpx.TransportError):
            if httpx.get(f"{host.url}/health", timeout=5, trust_env=False).is_success:
                replies = [host.server.ask(state, {"q": QUESTIONS["late"]}) for state in STATES[:12]]
                return {reply.headers.get("x-sayso-replica") for reply in replies}
        return set()

    def whole(self):
        """Waits until each host's port reaches the same two replicas, and returns those."""
        for host in (self.a, self.b):
            if not self.is_joined(host):
                self.join(host)
        began, seen = time.monotonic(), []

        def is_whole():
            seen[:] = map(self.answering, self.hosts)
            return (
                len(seen[0] - {None}) == 2 and all(each == seen[0] for each in seen) and all(map(gateway, self.hosts))
            )

        eventually(is_whole, lambda: f"{seen}\n{self.said()}", RECOVERY_SECONDS, period=2)
        print(f"\nwhole after {time.monotonic() - began:.0f} s", end=" ")
        return seen[0]

    def let_in(self, *hosts, seconds):
        """Floods the hosts with the limited key, and returns how many requests a second they let in together."""

        def flood(host):
            statuses, end = [], time.monotonic() + seconds
            with httpx.Client(headers={"authorization": "Bearer limited"}, timeout=30, trust_env=False) as client:
                while time.monotonic() < end:
                    # An empty body that is let in gets a 422, and costs no replica anything.
                    statuses.append(client.post(f"{host.url}/v1/systemone", json={}).status_code)
                    time.sleep(0.05)
            assert set(statuses) <= {422, 429}
            return statuses.count(422)

        with ThreadPoolExecutor(len(hosts)) as pool:
            rate = sum(pool.map(flood, hosts)) / seconds
        print(f"\n{rate:.1f} requests a second let in through {len(hosts)} hosts", end=" ")
        return rate

    def assert_nothing_outside_was_contacted(self):
        for host in self.hosts:
            for log in host.disk.glob("runs/*.log"):
                assert_only_loopback(log.with_suffix(".trace"), ["0.0.0.0", *(each.address for each in self.hosts)])

    def said(self):
        return "\n".join(f"{host.name}: {host.server.log.read_text()}" for host in self.hosts if host.server)

    @contextmanager
    def asked_through(self, *hosts):
        """The official SDK asks throughout the block, and no call may fail or be wrong."""
        with ExitStack() as stack:
            tallies = {host.name: stack.enter_context(self.traffic.asking(host.url, clients=2)) for host in hosts}
            time.sleep(2)
            yield
        for name, tally in tallies.items():
            print(f"\nthrough {name}: {tally}", end=" ")
        assert all(tally.seconds for tally in tallies.values())
        assert not [(name, problem) for name, tally in tallies.items() for problem in tally.problems], self.said()


def gateway(host):
    return host.server.named("ServeReplica:sayso:gateway")


@pytest.fixture(scope="module")
def new_cluster(tmp_path_factory, llama, open_checkpoint, oracle_for):
    @contextmanager
    def new():
        with three_hosts(tmp_path_factory.mktemp("hosts")) as hosts:
            yield Cluster(hosts, llama, open_checkpoint(llama), oracle_for(llama))

    return new


def test_changed_routes_and_keys_reach_every_host(new_cluster):
    """Only a catalog has routes, so this step has a cluster of its own."""
    with new_cluster() as cluster:
        cluster.write("routes.yaml", "first: small")
        models = json.dumps({"small": {"model": str(DISK / "model"), "replicas": 2}})
        cluster.start("--models", models, "--routes-file", DISK / "routes.yaml", first=(cluster.a, cluster.b))
        cluster.whole()

        def statuses(route, key):
            servers = [Server(None, host.url, None, key) for host in cluster.hosts]
            return {server.ask("A box.", QUESTIONS, model=route).status_code for server in servers}

        assert statuses("first", "any") == {200}
        with cluster.b.cut_off():
            cluster.write("routes.yaml", "later: small")
            cluster.write("keys", "new rate=100000\n")
            time.sleep(5)
        eventually(lambda: statuses("later", "new") == {200}, seconds=20)
        assert (statuses("later", "any"), statuses("first", "new")) == ({401}, {400})
        cluster.assert_nothing_outside_was_contacted()


@pytest.fixture(scope="module")
def cluster(new_cluster):
    with new_cluster() as cluster:
        cluster.start(DISK / "model", "--calibration", DISK / "fits.json", first=[cluster.a])
        yield cluster


@pytest.mark.parametrize(
    ("file", "refusal"), [("token", "refuses this token"), ("model/model.safetensors", "has other weights")]
)
def test_a_host_with_another_file_is_refused(cluster, file, refusal):
    original = (path := cluster.b.disk / file).read_bytes()
    path.write_bytes(original[:-4] + b"xxxx")
    try:
        refused = cluster.join(cluster.b)
        assert refused.process.wait(120) == 1
    finally:
        path.write_bytes(original)
    assert refusal in refused.log.read_text().splitlines()[-1]


def test_a_host_that_joins_under_load_takes_its_share_of_the_states(cluster):
    before = cluster.homes(cluster.head)
    assert len(set(before.values())) == 1
    with cluster.asked_through(cluster.head, cluster.a):
        cluster.whole()
    moved = sum(replica != before[state] for state, replica in cluster.homes(cluster.head).items())
    print(f"\n{moved} of {len(STATES)} states moved", end=" ")
    assert 0.25 <= moved / len(STATES) <= 0.75


def test_a_state_has_one_home_through_every_gateway(cluster, make_request):
    cluster.whole()
    computed = fewest = 0
    for state in (samples.words(2000, seed) for seed in range(200, 212)):
        pairs = list(zip(cluster.hosts, QUESTIONS.values(), strict=True))
        replies = [cluster.ask(host, state, question) for host, question in pairs]
        assert len({reply.headers["x-sayso-replica"] for reply in replies}) == 1
        computed += sum(int(reply.headers["x-sayso-computed-tokens"]) for reply in replies)
        prompts = cluster.checkpoint.prompts(make_request(state, QUESTIONS))
        fewest += len(prompts[0].prefix.tokens) + sum(len(prompt.suffix) for prompt in prompts)
    print(f"\nwork ratio {computed / fewest:.3f}", end=" ")
    assert computed / fewest <= 1.1


def test_a_keys_rate_holds_whichever_hosts_it_reaches(cluster):
    cluster.whole()
    for hosts in (cluster.hosts, [cluster.b]):
        # The first burst is let in at each gateway.
        cluster.let_in(*hosts, seconds=4)
        assert cluster.let_in(*hosts, seconds=10) == pytest.approx(RATE, rel=0.2)


@pytest.mark.parametrize("seconds", [10, SILENCE_SECONDS // 2])
def test_a_host_that_is_silent_for_a_while_keeps_its_replica(cluster, seconds):
    replicas = cluster.whole()
    with cluster.asked_through(cluster.head, cluster.a):
        with cluster.b.cut_off():
            time.sleep(seconds)
        with cluster.asked_through(cluster.b):
            # Ray's connections recover within as long again, and only then could it stop a replica.
            time.sleep(seconds)
            assert cluster.whole() == replicas


def test_no_replica_is_taken_for_dead_on_a_slow_and_lossy_link(cluster):
    replicas, homes = cluster.whole(), cluster.homes(cluster.head)
    with cluster.b.far_away(delay_ms=20, loss_percent=1), cluster.asked_through(*cluster.hosts):
        assert httpx.get(f"{cluster.b.url}/-/healthz", trust_env=False).elapsed.total_seconds() > 0.04
        time.sleep(40)
        assert cluster.homes(cluster.head) == homes
    assert cluster.whole() == replicas


def test_the_other_hosts_answer_while_the_head_is_silent_for_30_s(cluster):
    replicas = cluster.whole()
    with cluster.asked_through(cluster.a, cluster.b):
        cluster.let_in(cluster.a, cluster.b, seconds=4)
        with cluster.head.cut_off():
            # Its gateway then has calls under way, as that of a busy head would.
            cluster.head.poke(8)
            assert 0.8 * RATE <= cluster.let_in(cluster.a, cluster.b, seconds=30) <= 2 * RATE
        with cluster.asked_through(cluster.head):
            # Ray's connections recover within as long again, and only then could it stop a replica.
            time.sleep(35)
        assert cluster.whole() == replicas


def test_a_host_that_was_cut_off_never_answers_with_the_old_fit(cluster):
    replicas = cluster.whole()
    assert set(cluster.homes(cluster.b, FITTED).values()) == replicas
    with cluster.b.cut_off():
        cluster.fit(cluster.temperature + 1)
        time.sleep(8)
    for host in reversed(cluster.hosts):
        cluster.homes(host, FITTED)
    cluster.whole()
    assert set(cluster.homes(cluster.b, FITTED).values()) == replicas


def test_a_killed_host_serves_again_with_the_current_fit(cluster):
    replicas = cluster.whole()
    with cluster.asked_through(cluster.head, cluster.a):
        with cluster.b.cut_off():
            cluster.b.kill()
            cluster.fit(cluster.temperature + 1)
            time.sleep(10)
        later = cluster.whole()
    assert len(later - replicas) == 1
    assert set(cluster.homes(cluster.b, FITTED).values()) == later


def test_a_host_that_is_silent_for_2_minutes_joins_again(cluster):
    replicas = cluster.whole()
    with cluster.asked_through(cluster.head, cluster.a):
        with cluster.b.cut_off():
            cluster.fit(cluster.temperature + 1)
            began, earlier = time.monotonic(), len(cluster.head.server.log.read_text())
            eventually(lambda: "has left" in cluster.head.server.log.read_text()[earlier:], cluster.said)
            print(f"\ngiven up after {(silent := time.monotonic() - began):.0f} s", end=" ")
            assert silent == pytest.approx(SILENCE_SECONDS, abs=15)
            time.sleep(120 - silent)
        # Its old replica is about to be stopped, and may answer until then.
        for state in STATES[:4]:
            with suppress(httpx.TransportError):
                if (reply := cluster.b.server.ask(state, {"q": FITTED})).is_success:
                    assert cluster.is_right(reply, state, FITTED)
        later = cluster.whole()
    assert len(later - replicas) == 1
    assert set(cluster.homes(cluster.b, FITTED).values()) == later


def test_everything_stops_and_nothing_outside_was_contacted(cluster):
    cluster.whole()
    with cluster.asked_through(cluster.head, cluster.a):
        began = time.monotonic()
        cluster.b.stop()
        print(f"\nleft after {time.monotonic() - began:.0f} s", end=" ")
    cluster.head.stop()
    cluster.a.server.wait_for("The head has stopped", 30)
    cluster.a.stop()
    cluster.assert_nothing_outside_was_contacted()
    for host in cluster.hosts:
        eventually(lambda host=host: not host.processes(), host.processes, seconds=20)
        # Ray's folder has the logs, which a stop keeps.
        assert [path.name for path in host.disk.glob("tmp/*") if path.is_dir()] == ["ray"]
