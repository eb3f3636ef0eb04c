import pytest

from sayso.runtime.engines.vllm.block_cache import BlockCacheEngine
from sayso.runtime.prompts import Prefix, Prompt


class Account(BlockCacheEngine):
    complete = close = None


@pytest.mark.parametrize(
    ("length", "cached", "keep", "blocks"),
    [(1760, 0, 1712, 6), (3360, 0, 3312, 11), (1760, 1712, 1712, 0), (1760, 1712, 0, 0), (1630, 1584, 1584, 4)],
)
def test_the_account_of_the_cache_counts_the_blocks_that_a_prompt_adds(length, cached, keep, blocks):
    cache = Account(128, unit=16, block_size=800, blocks=100, uses_custom_scheduler=True)
    cache.record_request(Prompt(Prefix([0] * length), [], (1,)), cached, keep=keep)
    assert cache.turnover == blocks / 100
