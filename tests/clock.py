"""An event loop on a clock of its own, where waiting takes no time."""

import asyncio
import functools
import selectors
from unittest import mock


class Skipping(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "Everything waits, and nothing will wake it."
        self.now += timeout
        return super().select(0)


async def _at_once(function, *args):
    return function(*args)


def simulated(test):
    """Runs an async test there. `time.monotonic` follows that clock."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        clock = Skipping()
        with (
            mock.patch("time.monotonic", lambda: clock.now),
            mock.patch("asyncio.to_thread", _at_once),
            asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner,
        ):
            runner.run(test(*args, **kwargs))

    return run
