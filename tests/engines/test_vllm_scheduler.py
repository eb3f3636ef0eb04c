"""Where a hybrid model's prompts stop. Each stop is a step of the engine."""

from types import SimpleNamespace

import pytest

from sayso.engines.vllm_scheduler import TRANSIENT, next_chunk

BLOCK, UNIT = 800, 16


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
        pytest.param(1760, 1712, True, [1760], id="a question"),
        pytest.param(1630, 1584, True, [1600, 1630], id="a question across a block's end"),
        pytest.param(900, 0, True, [900], id="a question with no state to keep"),
    ],
)
def test_a_prompt_stops_only_where_a_checkpoint_is_kept(length, cached, transient, expected):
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
