"""Finds out which model answers a job. A run's header keeps that."""

import dataclasses
import json
import logging
from typing import Any

from sayso.client.base import BaseDecider
from sayso.client.client import Client
from sayso.core import documents
from sayso.core.answers import Decision
from sayso.core.decision import Origin
from sayso.errors import NO_LEARNED_FIT, SaysoError, SettingsError
from sayso.runtime.decider import Decider

_PROBE = {"state": "The lamp is on.", "questions": {"probe": {"type": "noul", "instructions": "Is it on?"}}}
_DECISIVE = ("model_id", "prompt_sha256", "rotations", "calibration_sha256", "engine", "weights_sha256", "model_sha256")


class Identity(documents.Record):
    """Says which model, server and settings gave a set of answers."""

    model: str
    # Only Sayso has one, and not for a split or a cascade.
    provenance: dict[str, Any] | None
    tokenizer_revision: str | None
    server: str | None
    # For a model in this process: a hash of the settings that change its arithmetic.
    engine_sha256: str | None = None

    @property
    def has_fits(self) -> bool:
        return bool(self.provenance and self.provenance.get("calibration_sha256"))

    @property
    def fits(self) -> list[dict[str, Any]]:
        """The first release did not list its fits, even if it had some."""
        return list((self.provenance or {}).get("fits") or ())

    def describes(self, now: "Identity") -> bool:
        """Says whether the model is still this one. An earlier release recorded fewer hashes."""
        if (self.server, self.engine_sha256) != (now.server, now.engine_sha256):
            return False
        if self.provenance and now.provenance:
            return all(self.provenance[name] == now.provenance.get(name) for name in self.provenance.keys() & _DECISIVE)
        return (self.model, self.provenance) == (now.model, now.provenance)


def identify(decider: BaseDecider) -> tuple[Identity, Origin | None]:
    """Also returns the origin that every result must have. A split or a cascade has no single one."""
    if isinstance(decider, Client):
        return _of_server(decider)
    if not isinstance(decider, Decider):
        raise SettingsError(f"The decider should be a Decider or a Client, and is a {type(decider).__name__}.")
    provenance, settings = json.loads(json.dumps(dataclasses.asdict(decider.provenance))), decider.settings
    # A setting that is None is left out, so a run that was begun before it existed can still be resumed.
    arithmetic = settings.model_dump(include={"dtype", "engine_args", "engine_url", "merge_adapter"}, exclude_none=True)
    return _of_model(settings.name, provenance, server=None, engine_sha256=documents.digest(arithmetic))


def _of_server(client: Client) -> tuple[Identity, Origin | None]:
    # The probe comes first, because it waits for a server that is still waking.
    [probe] = client.decide_each([_PROBE])
    if isinstance(probe, SaysoError) and NO_LEARNED_FIT not in str(probe):
        raise probe
    card = client.card()
    if (route := card.get("x_route") or {}) and not route.get("model"):
        return _of_model(_route_name(card), None, server=client.url)[0], None
    probed = (probe.origin or Origin(probe.model, None)) if isinstance(probe, Decision) else None
    name = route.get("model") or (probed and probed.model) or card.get("name") or "unnamed"
    provenance = card["x_provenance"] if isinstance(card.get("x_provenance"), dict) else None
    identity, origin = _of_model(str(name), provenance, server=client.url)
    return identity, probed if probed and not provenance else origin


def has_other_route(client: Client, identity: Identity) -> bool:
    """Says whether a split or a cascade has been edited. No answer shows that, so the server is asked."""
    try:
        card = client.card()
    except SaysoError as error:
        logging.getLogger("sayso").warning("The route could not be checked for changes during the job. %s", error)
        return False
    return bool(card) and _route_name(card) != identity.model


def _route_name(card: dict[str, Any]) -> str:
    return f"{card['name']} {json.dumps(card.get('x_route'))}"


def _of_model(name: str, provenance: dict[str, Any] | None, **place: str | None) -> tuple[Identity, Origin]:
    known = provenance or {}
    identity = Identity(model=name, provenance=provenance, tokenizer_revision=known.get("tokenizer_revision"), **place)
    return identity, Origin(name, known.get("model_sha256"), known.get("calibration_sha256"))
