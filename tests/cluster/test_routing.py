import pickle
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.simulate import make_jobs, simulate
from sayso.core.decision import Question, Request
from sayso.runtime.formats.sets import nouls
from sayso_cluster.gateway.affinity import affinity, choose, order
from sayso_cluster.gateway.ledger import MEMORY_SECONDS, Ledger, Ticket
from tests import pictures, samples
from tests.commands import environment

REPLICAS = [f"replica-{i}" for i in range(8)]
IDLE = dict.fromkeys(REPLICAS, 0)
QUESTION = Question("q", "noul", "Is it wet?", {"false": None, "true": None})


def key(state, cache_key=None, questions=1):
    return affinity(Request(state, (QUESTION,) * questions, cache_key))


def home(state, replicas=REPLICAS, **more):
    return choose(key(state, **more), dict.fromkeys(replicas, 0), {})


@given(st.text(st.characters(exclude_categories=["Cs"])), st.permutations(REPLICAS), st.integers(1, 9))
def test_a_states_order_depends_on_neither_its_questions_nor_how_replicas_are_listed(state, shuffled, questions):
    expected = list(order(key(state), REPLICAS))
    assert list(order(key(state, questions=questions), shuffled)) == expected
    assert sorted(expected) == REPLICAS


def test_another_process_agrees():
    code = f"from tests.cluster.test_routing import home; print([home(str(i)) for i in range(20)] == {[home(str(i)) for i in range(20)]})"  # noqa: E501
    done = subprocess.run([sys.executable, "-c", code], env=environment(PYTHONHASHSEED=7), capture_output=True)
    assert done.stdout == b"True\n"


def test_short_states_that_begin_alike_spread_evenly():
    counts = Counter(home(f"A customer wrote about ticket {i}") for i in range(4000))
    assert all(400 < counts[replica] < 600 for replica in REPLICAS)


def test_a_new_replica_takes_its_share_of_states_and_nothing_else_moves():
    states = [samples.words(100, i) for i in range(1800)]
    moved = [home(s, [*REPLICAS, "new"]) for s in states if home(s, [*REPLICAS, "new"]) != home(s)]
    assert set(moved) == {"new"}
    assert 150 < len(moved) < 250


def test_a_growing_transcript_keeps_its_home():
    text = samples.words(1000, 0)
    assert len({home(text[:length]) for length in range(1024, 4096, 100)}) == 1


def test_a_prompt_cache_key_overrides_the_state():
    assert len({home(f"state {i}", cache_key="chat-7") for i in range(20)}) == 1


def test_different_states_under_one_prompt_cache_key_each_add_to_the_load():
    ledger, keys = Ledger(), [key(samples.words(1000, index), "chat-7") for index in range(3)]
    [replica] = {ledger.place(each, REPLICAS) for each in keys}
    assert ledger.loads == {replica: sum(each.state_tokens + each.question_tokens for each in keys)}


def test_a_request_leaves_its_home_only_when_that_is_far_above_the_mean():
    first, second, *_ = order(key("A box."), REPLICAS)
    assert choose(key("A box."), IDLE | {first: 500}, {}) == first
    assert choose(key("A box."), dict.fromkeys(REPLICAS, 100_000) | {first: 105_000}, {}) == first
    assert choose(key("A box."), IDLE | {first: 100_000}, {}) == second


def test_a_longer_state_waits_longer_for_its_home():
    short, long = key("wet " * 10, "one key"), key("wet " * 4000, "one key")
    first, second, *_ = order(short, REPLICAS)
    assert next(order(long, REPLICAS)) == first
    assert [choose(state, IDLE | {first: 10_000}, {}) for state in (short, long)] == [second, first]


def test_a_replica_that_has_the_state_is_used_as_soon_as_its_home_is_busier():
    first, *_, last = order(key("A box."), REPLICAS)
    assert choose(key("A box."), IDLE | {first: 50}, {last: 0}) == first
    assert choose(key("A box."), IDLE | {first: 500}, {last: 0}) == last


def test_a_hot_state_spreads_and_comes_home_when_it_cools():
    ledger, state = Ledger(), key(samples.words(1000, 0))
    placed = [ledger.place(state, REPLICAS) for _ in range(400)]
    assert len(set(placed)) >= 6
    for replica in placed:
        ledger.release(state, replica)
    assert ledger.place(state, REPLICAS) == placed[0]


def test_a_state_is_charged_only_where_it_was_not_sent_lately():
    now = 0.0
    ledger, state = Ledger(lambda: now), key(samples.words(1000, 0))
    charges = []
    for pause in (0, 1, MEMORY_SECONDS):
        now += pause
        replica = ledger.place(state, REPLICAS)
        charges.append(ledger.loads[replica] - state.question_tokens)
        ledger.release(state, replica)
    assert charges == [state.state_tokens, 0, state.state_tokens]


@pytest.mark.parametrize(("workload", "bound"), [("revisit", 1.15), ("preamble", 1.35), ("growing", 2.2)])
def test_eight_simulated_replicas_stay_near_the_floor(workload, bound):
    assert 1 <= simulate(make_jobs(workload, 8, 0), 8, 0.4, 0, by_state=True).work_ratio <= bound


@pytest.mark.parametrize("load", [0.1, 0.4])
def test_a_simulated_hot_state_waits_no_longer_than_under_rays_rule(load):
    jobs = make_jobs("skewed", 8, 0)
    ours, rays = (simulate(jobs, 8, load, 0, by_state=by_state) for by_state in (True, False))
    assert ours.p95_wait_ms <= rays.p95_wait_ms


@pytest.mark.parametrize("count", [2, 8, 64])
@pytest.mark.parametrize("length", [10, 1000, 8000])
def test_eight_requests_about_one_state_stay_together_on_an_idle_cluster(count, length):
    ledger, state = Ledger(), samples.words(length, 0)
    assert len({ledger.place(key(state), [str(i) for i in range(count)]) for _ in range(8)}) == 1


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans(), st.booleans()), max_size=30), st.randoms())
def test_the_ledger_is_empty_once_every_ticket_is_closed(calls, random):
    ledger, tickets = Ledger(), []
    for state, keyed, placed_twice in calls:
        tickets.append(Ticket(ledger, key("wet " * 1000 * state, "chat" if keyed else None)))
        for _ in range(1 + placed_twice):
            tickets[-1].place(REPLICAS[:2])
    assert bool(ledger.loads) == bool(calls)
    for ticket in random.sample(tickets, len(tickets)):
        ticket.close()
        ticket.place(REPLICAS)
    assert ledger.loads == {}


def test_a_ticket_does_not_travel_to_the_replica():
    assert pickle.loads(pickle.dumps(Ticket(Ledger(), key("A box.")))) is None


def test_a_picture_has_one_home_whatever_its_placeholder_and_pictures_spread(make_request):
    def home_of(picture, placeholder):
        state = {"notes": samples.words(300, 0), "photo": placeholder}
        request = make_request(state, {"q": samples.noul()}, images={placeholder: picture})
        return choose(affinity(request), IDLE, {})

    files = [pictures.file(pictures.shape(size=(20 + i, 20))) for i in range(60)]
    assert all(home_of(file, "<image:1>") == home_of(file, "<image:22>") for file in files)
    assert {home_of(file, "<image:1>") for file in files} == set(REPLICAS)


def test_a_model_that_shares_no_prefix_is_routed_by_load():
    ledger, request = Ledger(), Request("One short state.", (QUESTION,))
    assert len({ledger.place(affinity(request), REPLICAS) for _ in range(3)}) == 1
    ledger = Ledger()
    placed = [ledger.place(affinity(request, shares_prefixes=False), REPLICAS) for _ in range(16)]
    assert Counter(placed) == dict.fromkeys(REPLICAS, 2)


@pytest.mark.parametrize("shares_prefixes", [True, False])
def test_a_set_is_estimated_to_cost_about_what_its_nouls_do(shares_prefixes):
    tags = Question("tags", "set", samples.words(50, 0), dict.fromkeys(map(str, range(40))))
    whole, parts = (
        affinity(Request(samples.words(300, 1), tuple(questions)), shares_prefixes=shares_prefixes)
        for questions in ([tags], nouls(tags))
    )
    assert whole.question_tokens == pytest.approx(parts.question_tokens, rel=0.2)
