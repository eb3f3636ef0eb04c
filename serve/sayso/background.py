"""An event loop on a thread of its own. Engines and sessions belong to one loop, and callers come from any or none."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from sayso.errors import SaysoError

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]


class BackgroundLoop:
    """`owner` is the class that its messages name."""

    def __init__(self, owner: str) -> None:
        self._owner, self.loop = owner, asyncio.new_event_loop()
        self._lock, self._is_closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._run_loop, name="sayso", daemon=True)
        self._thread.start()

    def _run_loop(self) -> None:
        self.loop.run_forever()
        self.loop.close()

    def first(self, work: Work[T]) -> T:
        """Runs the owner's set-up. If that fails or is interrupted, the loop stops without being waited for."""
        try:
            return self._submit(work).result()
        except BaseException:
            self.loop.call_soon_threadsafe(self.loop.stop)
            raise

    def run(self, work: Work[T]) -> T:
        future = self._submit(work)
        try:
            return future.result()
        except CancelledError:
            raise self._closed_early() from None
        finally:
            future.cancel()

    async def arun(self, work: Work[T]) -> T:
        try:
            return await asyncio.wrap_future(self._submit(work))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise self._closed_early() from None

    def _closed_early(self) -> SaysoError:
        return SaysoError(f"This {self._owner} was closed before it answered.")

    def _submit(self, work: Work[T]) -> Future[T]:
        with self._lock:
            if self._is_closed:
                raise SaysoError(f"This {self._owner} is closed.")
            return asyncio.run_coroutine_threadsafe(work(), self.loop)

    def close(self, last: Work[None]) -> None:
        """Cancels all work, runs `last` and ends the thread. A second call does nothing."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        asyncio.run_coroutine_threadsafe(_stop(last), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()


async def _stop(last: Work[None]) -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await last()
