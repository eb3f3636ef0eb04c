"""An engine with no model, for faults and for counting work. Its cache behaves like a hybrid model's."""

import asyncio

from sayso.engines.base import Reply


class ScriptedEngine:
    name = "scripted"
    max_labels = 128

    def __init__(self, snapshot_unit=None):
        self.snapshot_unit = snapshot_unit
        self.turnover = 0.0
        self.cache_tokens = 10**9
        self.checkpoints = set()
        self.calls = []
        self.salts = []
        self.running = 0
        self.gate = asyncio.Event()
        self.gate.set()
        self.fault = None

    def footprint(self, tokens):
        return tokens / self.cache_tokens

    async def score(self, prompt, labels, *, keep=False):
        self.salts.append(prompt.prefix.salt)
        tokens = tuple(prompt.tokens)
        cached = max((len(c) for c in self.checkpoints if tokens[:-1][: len(c)] == c), default=0)
        self.calls.append((len(tokens), cached, len(labels)))
        self.running += 1
        try:
            await asyncio.sleep(0)
            await self.gate.wait()
        finally:
            self.running -= 1
        if keep and (unit := self.snapshot_unit):
            self.checkpoints.add(tokens[: (len(tokens) - 1) // unit * unit])
        reply = Reply({label: -8.0 - label % 7 for label in labels}, cached)
        return self.fault(reply) if self.fault else reply

    async def check(self):
        pass

    def close(self):
        pass


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)
