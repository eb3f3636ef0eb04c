"""Where a hybrid model's prompts stop. Each stop is a step of the engine."""

from types import SimpleNamespace

import pytest

from sayso.core.prompts import Prefix, Prompt
from sayso.engines.vllm.block_cache import BlockCacheEngine
from sayso.engines.vllm.plugins.scheduler import TRANSIENT, next_chunk

BLOCK, UNIT = 800, 16


class Account(BlockCacheEngine):
    complete = close = None


def request(length, *, transient=False, shared=0):
    return SimpleNamespace(
        num_prompt_tokens=length,
        num_computed_tokens=0,
        shared_prefix_boundary=shared,
        sampling_params=SimpleNamespace(extra_args={TRANSIENT: True} if transient else None),
    )


@pytest.mark.parametrize(
    ("length", "cached", "transient", "expected"),
    [
        pytest.param(1713, 0, False, [1712, 1713], id="a state"),
        pytest.param(1713, 1712, False, [1713], id="a cached state"),
        pytest.param(1713, 800, False, [1712, 1713], id="a state behind a shared block"),
        pytest.param(1713, 496, False, [800, 1712, 1713], id="a state that has grown past a block"),
        pytest.param(1601, 0, False, [1600, 1601], id="a state that ends with a block"),
        pytest.param(3313, 0, False, [3200, 3312, 3313], id="a long state"),
        pytest.param(1760, 1712, True, [1760], id="a question"),
        pytest.param(1630, 1584, True, [1600, 1630], id="a question across a block's end"),
        pytest.param(900, 0, True, [900], id="a question with no state to keep"),
    ],
)
def test_a_prompt_stops_only_where_a_snapshot_is_kept(length, cached, transient, expected):
    prompt, stops = request(length, transient=transient), []
    prompt.num_computed_tokens = cached + next_chunk(None, BLOCK, UNIT, prompt, length - cached, cached, 0)
    stops.append(prompt.num_computed_tokens)
    while stops[-1] < length:
        prompt.num_computed_tokens += next_chunk(None, BLOCK, UNIT, prompt, length - stops[-1])
        stops.append(prompt.num_computed_tokens)
    assert stops == expected


@pytest.mark.parametrize(("room", "shared"), [(1000, 0), (1713, 800)])
def test_vllm_cuts_a_prompt_that_is_over_the_steps_room_or_shares_an_opening(room, shared):
    prompt, calls = request(1713, shared=shared), []
    assert next_chunk(lambda *args: calls.append(args) or 800, BLOCK, UNIT, prompt, room, 0, 0) == 800
    assert calls == [(prompt, room, 0, 0)]


def test_a_prompt_that_is_all_scheduled_gets_no_more():
    prompt = request(1600)
    prompt.num_computed_tokens = 1600
    assert next_chunk(lambda _, room: room, BLOCK, UNIT, prompt, 0) == 0


@pytest.mark.parametrize(
    ("length", "transient", "expected"), [(1590, True, 70), (1600, True, 80), (1601, True, 16), (1590, False, 16)]
)
def test_where_kernels_take_snapshots_only_a_question_within_its_block_is_ours(length, transient, expected):
    prompt = request(length, transient=transient)
    assert next_chunk(lambda *_: 16, BLOCK, None, prompt, length - 1520, 1520, 0) == expected


@pytest.mark.parametrize(
    ("length", "cached", "keep", "blocks"),
    [(1713, 0, True, 6), (3313, 0, True, 11), (1713, 1712, True, 0), (1760, 1712, False, 0), (1630, 1584, False, 4)],
)
def test_the_account_of_the_cache_counts_the_blocks_that_a_prompt_adds(length, cached, keep, blocks):
    cache = Account(128, UNIT, BLOCK, 100, uses_custom_scheduler=True)
    cache.record_request(Prompt(Prefix([0] * length), [], (1,)), cached, keep=keep)
    assert cache.turnover == blocks / 100
