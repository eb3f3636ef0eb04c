"""What the API needs from a cluster's gateway or from a local replica."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic import BaseModel, Field

from sayso.core.decision import Outcome, Provenance, Request, Result
from sayso.operation.metrics import Recorder


class Health(BaseModel):
    status: Literal["ok", "idle"] = Field(description="idle means that the cluster has scaled to zero replicas.")
    backend: str


class Backend(Protocol):
    async def decide(self, request: Request) -> Result: ...

    async def decide_many(self, requests: Sequence[Request], seconds: float) -> list[Outcome]:
        """Answers requests that share their questions, or some of them, as far as it can in so many seconds."""

    async def provenance(self) -> Provenance: ...

    async def health(self) -> Health:
        """Raises `UnavailableError` if there should be a replica that can answer, and there is none."""


@dataclass(frozen=True, slots=True)
class Served:
    """One model of a server, and the recorder that labels metrics with its name."""

    backend: Backend
    record: Recorder
