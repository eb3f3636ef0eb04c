"""An engine with no model, for faults and for counting work. Its cache behaves like a hybrid model's."""

import asyncio

from sayso.runtime.engines.base import Output
from sayso.runtime.engines.completions import CompletionEngine


class ScriptedEngine(CompletionEngine):
    name = "scripted"

    def __init__(self, snapshot_unit=None):
        super().__init__(128, snapshot_unit)
        self.cache_tokens = 10**9
        self.snapshots = set()
        self.calls = []
        self.salts = []
        self.running = 0
        self.gate = asyncio.Event()
        self.gate.set()
        self.fault = None
        self.seconds = 0

    def footprint(self, tokens):
        return tokens / self.cache_tokens

    async def complete(self, prompt, *, keep=0):
        self.salts.append(prompt.prefix.salt)
        tokens = tuple(prompt.tokens)
        cached = max((len(c) for c in self.snapshots if tokens[:-1][: len(c)] == c), default=0)
        self.calls.append((len(tokens), cached, len(prompt.labels)))
        self.running += 1
        try:
            await asyncio.sleep(self.seconds)
            await self.gate.wait()
        finally:
            self.running -= 1
        if keep and (unit := self.snapshot_unit):
            self.snapshots.add(tokens[: (len(tokens) - 1) // unit * unit])
        reply = Output([-8.0 - label % 7 for label in prompt.labels], computed_tokens=len(tokens) - cached)
        return self.fault(reply) if self.fault else reply

    def close(self):
        pass


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)
