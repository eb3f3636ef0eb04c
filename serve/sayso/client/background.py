"""An event loop on a thread of its own. Engines and sessions belong to one loop, and callers come from any or none."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from sayso.errors import SaysoError

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]


class BackgroundLoop:
    """A forked process inherits no thread. There the loop starts anew if it `survives_fork`, or else refuses work."""

    def __init__(
        self, owner: object, new_loop: Callable[[], asyncio.AbstractEventLoop], *, survives_fork: bool
    ) -> None:
        self._owner: object = owner
        self._new_loop = new_loop
        self._name, self._survives_fork, self._is_closed = type(owner).__name__, survives_fork, False
        self._locks: dict[int, threading.Lock] = {}
        self._start()

    @property
    def _lock(self) -> threading.Lock:
        """Each process has its own, because a lock that was held during a fork stays held in the child."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _start(self) -> None:
        self._pid, self.loop = os.getpid(), self._new_loop()
        self._thread = threading.Thread(target=self._run_loop, args=[self._owner], name="sayso", daemon=True)
        self._thread.start()

    def _run_loop(self, owner: object) -> None:
        """The thread keeps `owner` alive in a fork too, which never unwinds the threads of its parent.

        If the fork finalized what the owner holds, it would disturb the parent's connections and engine.
        """
        self.loop.run_forever()
        self.loop.close()

    def first(self, work: Work[T]) -> T:
        """Runs the owner's set-up. If that fails or is interrupted, the loop stops without being waited for."""
        try:
            return self.submit(work).result()
        except BaseException:
            self.loop.call_soon_threadsafe(self.loop.stop)
            raise

    def run(self, work: Work[T]) -> T:
        return self.wait(self.submit(work))

    def wait(self, future: Future[T]) -> T:
        """Returns what submitted work returns. An interrupt drops the work."""
        try:
            return future.result()
        except CancelledError:
            raise self._closed_early() from None
        finally:
            future.cancel()

    async def arun(self, work: Work[T]) -> T:
        try:
            return await asyncio.wrap_future(self.submit(work))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise self._closed_early() from None

    def _closed_early(self) -> SaysoError:
        return SaysoError(f"This {self._name} was closed before it answered.")

    def submit(self, work: Work[T]) -> Future[T]:
        with self._lock:
            if self._is_closed:
                raise SaysoError(f"This {self._name} is closed.")
            if self._pid != os.getpid():
                if not self._survives_fork:
                    raise SaysoError(
                        f"This {self._name} cannot answer in a process that was forked from the one that made it. Use "
                        "multiprocessing's spawn method and make one in each process, or ask a server with a Client."
                    )
                self._start()
            return asyncio.run_coroutine_threadsafe(work(), self.loop)

    def close(self, last: Work[None]) -> None:
        """Cancels all work, runs `last` and ends the thread. A second call does nothing."""
        with self._lock:
            is_running, self._is_closed = not self._is_closed and self._pid == os.getpid(), True
        if not is_running:
            return
        asyncio.run_coroutine_threadsafe(_stop(last), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self._owner = None


async def _stop(last: Work[None]) -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await last()
