"""A model of a catalog that does not load leaves the others serving."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sayso.core.decision import Outcome, Provenance, Request
from sayso.core.saved import SavedQuestion
from sayso.errors import SaysoError, UnavailableError
from sayso.operation.settings import Settings
from sayso.server.backend import Health


class Failures:
    """Collects, by model, why it did not load. It raises once no model is left."""

    def __init__(self, settings: Settings) -> None:
        self._names = list(settings.models)
        self.causes: dict[str, str] = {}

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        try:
            yield
        except SaysoError as error:
            if not self._names:
                raise
            self.causes[name] = str(error)
            if len(self.causes) == len(self._names):
                causes = " ".join(f"{each}: {self.causes[each]}" for each in self._names)
                raise SaysoError(f"No model loaded. {causes}") from None


class Absent:
    """The `Backend` of a model that did not load. The cause may name paths, so clients are not told it."""

    def __init__(self, name: str) -> None:
        self._message = f"The model {name} did not load. The server's operator has been told why."

    async def decide(self, requests: Sequence[Request], seconds: float) -> list[Outcome]:
        raise UnavailableError(self._message)

    async def provenance(self) -> Provenance:
        raise UnavailableError(self._message)

    async def questions(self) -> list[SavedQuestion]:
        raise UnavailableError(self._message)

    async def health(self) -> Health:
        raise UnavailableError(self._message)
