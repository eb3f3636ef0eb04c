"""Many short states with one question: the batch route, and the transformers engine's batches."""

import asyncio
from functools import partial

import aiohttp

from benchmarks import page, ratios, systems
from benchmarks.overhead import SETTINGS
from benchmarks.setup import Setup, log
from benchmarks.whole import WholePrompts
from sayso import Decider, Decision
from sayso.bench.workloads import Shape, generate
from sayso.core.questions import Query, validate
from tests import releases

QUESTIONS = {"refund": {"type": "noul", "instructions": "Does the customer want a refund?"}}
ROUTE_STATES, IN_FLIGHT = 256, 32
ENGINE_STATES, PADDED_ROWS = 64, 16


def _states(count: int, seed: object) -> list[str]:
    return [item.state for item in generate("unique", Shape(1, min_words=5, max_words=100), str(seed), count)]


def route(setup: Setup) -> str:
    async def post(session: aiohttp.ClientSession, path: str, **body: object) -> dict:
        async with session.post(f"{server.url}/v1/{path}", json=body | {"questions": QUESTIONS}) as reply:
            return await reply.json()

    async def together(states: list[str]) -> list[dict]:
        return (await post(session, "systemone/batch", states=states))["results"]

    async def singly(states: list[str]) -> list[dict]:
        waiting = iter(states)

        async def client() -> list[dict]:
            return [await post(session, "systemone", state=state) for state in waiting]

        return [reply for replies in await asyncio.gather(*(client() for _ in range(IN_FLIGHT))) for reply in replies]

    def way(ask, piece: int) -> tuple[int, float]:
        # Each way has states of its own, or one would find the other's answers in the repeat cache.
        states, replies = _states(ROUTE_STATES, (ask.__name__, piece)), []
        seconds = ratios.timed(lambda: replies.extend(runner.run(ask(states))))
        if sum("answers" in reply for reply in replies) != len(states):
            raise SystemExit("A state was not answered.")
        return len(states), seconds

    async def connect() -> aiohttp.ClientSession:
        return aiohttp.ClientSession()

    with (
        systems.variant("instant", releases.download(), **SETTINGS) as server,
        asyncio.Runner() as runner,
    ):
        session = runner.run(connect())
        way(together, 0), way(singly, 0)
        [ratio] = ratios.compare(partial(way, together), partial(way, singly))
        runner.run(session.close())
    table = page.speed(f"{ROUTE_STATES} states in one request", f"a request for each, {IN_FLIGHT} in flight", ratio)
    return (
        f"{table}\n\n{setup.describe(method=f'HAProxy mode; two replicas whose engine takes no time; {ratios.METHOD}')}"
    )


def transformers_engine(setup: Setup) -> str:
    import torch

    log("the transformers engine against padded batches")
    model, device = releases.download(), "cuda" if setup.gpus else "cpu"
    whole, dtype = WholePrompts(model), "bfloat16" if setup.gpus else "float32"
    network = releases.load_base(model).to(device, getattr(torch, dtype))

    @torch.inference_mode()
    def padded(states: list[str]) -> None:
        """As a careful user would write it: sorted by length, padded on the left, and logits for one position."""
        requests = (validate(Query, {"state": state, "questions": QUESTIONS}).to_request() for state in states)
        prompts = sorted((prompt for request in requests for prompt in whole.prompts(request)), key=lambda p: len(p[0]))
        for start in range(0, len(prompts), PADDED_ROWS):
            rows, labels = zip(*prompts[start : start + PADDED_ROWS], strict=True)
            ids = torch.tensor([[0] * (len(rows[-1]) - len(row)) + row for row in rows], device=device)
            mask = torch.tensor([[0] * (len(rows[-1]) - len(row)) + [1] * len(row) for row in rows], device=device)
            logits = network(ids, attention_mask=mask, use_cache=False, logits_to_keep=1).logits
            logits[:, -1, list(labels[0])].softmax(-1).tolist()

    def ours(states: list[str]) -> None:
        if not all(isinstance(each, Decision) for each in decider.decide_many(states, QUESTIONS)):
            raise SystemExit("A state was not answered.")

    def way(work, piece: int) -> tuple[int, float]:
        return ENGINE_STATES, ratios.timed(partial(work, _states(ENGINE_STATES, piece)))

    with Decider(model, engine="transformers", device=device, dtype=dtype) as decider:
        way(ours, 0), way(padded, 0)
        [ratio] = ratios.compare(partial(way, ours), partial(way, padded))
    theirs = f"sorted and padded batches of {PADDED_ROWS} in transformers"
    table = page.speed(f"`decide_many` on {ENGINE_STATES} states", theirs, ratio)
    return f"{table}\n\n{setup.describe(method=f'SmolLM2-135M in {dtype}; {ratios.METHOD}')}"
