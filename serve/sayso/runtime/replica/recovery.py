"""Tries a failed job again, and so finds out whether the cache, the engine or the input is to blame."""

import dataclasses
import secrets

from cachetools import LRUCache

from sayso.errors import EngineError, UnanswerableError
from sayso.operation import metrics
from sayso.runtime.engines.base import Job, JobResult
from sayso.runtime.prompts import with_salt
from sayso.runtime.replica.watchdog import Watchdog

_ATTEMPTS = 3


class Recovery:
    def __init__(self, watchdog: Watchdog, record: metrics.Recorder) -> None:
        self._watchdog, self._record = watchdog, record
        # The states that were answered only under a new salt. Their old cache entries may be damaged.
        self._salts: LRUCache[bytes, str] = LRUCache(4096)

    async def run(self, job: Job) -> JobResult:
        key, errors = job.prefix.key, list[EngineError]()
        salt = self._salts.get(key)
        while len(errors) < _ATTEMPTS:
            self._watchdog.raise_if_out()
            # The input is blamed only if it fails both before and after the engine has answered a probe.
            if len(errors) == _ATTEMPTS - 1 and await self._watchdog.probe():
                raise errors[0]
            if salt:
                job = dataclasses.replace(job, prompts=with_salt(job.prompts, salt))
            try:
                result = await self._watchdog.run(job)
            except EngineError as error:
                errors.append(error)
                job, salt = dataclasses.replace(job, is_cached=False), secrets.token_hex(16)
                continue
            if errors:
                self._salts[key] = job.prefix.salt
                metrics.record_fault(self._record, "recovered", errors[0])
            return result
        metrics.record_fault(self._record, "input", errors[0])
        raise UnanswerableError(f"{errors[0]} The engine fails on this request, and answers others.")
