import asyncio
import tempfile

import pytest

from sayso.operation.settings import Settings
from sayso_cluster.worker.sharing import turn_to_load


@pytest.mark.parametrize(("gpus", "expected"), [(0.5, "+-+-"), (1, "++--"), (0, "++--")])
async def test_only_replicas_that_share_a_gpu_load_in_turn(gpus, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    events = []

    async def load():
        async with turn_to_load(Settings(model="m", gpus_per_replica=gpus)):
            events.append("+")
            await asyncio.sleep(0.05)
            events.append("-")

    await asyncio.gather(load(), load())
    assert "".join(events) == expected
