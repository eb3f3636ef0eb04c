"""What the API needs from whatever stands behind it."""

from typing import Protocol

from sayso.core.decision import Provenance, Request, Result


class Backend(Protocol):
    async def decide(self, request: Request) -> Result: ...

    async def provenance(self) -> Provenance: ...

    async def health(self) -> str:
        """The engine's name if a replica can answer; else it raises `UnavailableError`."""
