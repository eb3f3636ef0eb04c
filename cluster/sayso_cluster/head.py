"""What the other hosts ask of a head: what it serves, whether they still belong to it, and its files.

This goes over plain HTTP, with a new connection each time. After a silence, Ray's own connections take as long
again to recover.
"""

import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx
from pydantic import BaseModel, ValidationError

from sayso.core import documents
from sayso.errors import CheckpointError, ResourceError, SettingsError, one_line
from sayso.runtime.checkpoint import lora
from sayso.runtime.formats.planner import Checkpoint

DEFAULT_PORT = 7379
# A host that is silent for about this long is given up, and loads its models again once it is back. TCP waits twice as
# long before each new try, so only a silence of up to half as long is sure to be over in time.
SILENCE_SECONDS = 90
TOKEN_VARIABLE = "RAY_AUTH_TOKEN_PATH"
_NODE_SECONDS = 3


class Model(BaseModel):
    settings: dict[str, Any]
    fingerprint: str


class Description(BaseModel):
    version: str
    ray_address: str
    haproxy: bool
    port: int
    metrics_port: int | None
    decision_log: Path | None = None
    models: dict[str, Model]


def versions() -> str:
    """Ray refuses a node whose Python differs from the head's, even in its last number."""
    return f"{version('sayso')} with Ray {version('ray')} and Python {platform.python_version()}"


def split(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and ":" not in parts.hostname and parts.netloc == address and parts.port != 0:
            # These raise for a number above 255, and for a name with an empty or a long part.
            httpx.URL(f"http://{address}")
            parts.hostname.encode("idna")
            return parts.hostname, parts.port or DEFAULT_PORT
    except (ValueError, httpx.InvalidURL):
        pass
    raise SettingsError(f"A head's address is HOST or HOST:PORT, with a name or an IPv4 address, and not {address}.")


def token() -> str:
    if not (path := os.environ.get(TOKEN_VARIABLE)):
        raise SettingsError(
            f"The hosts of a cluster share a secret token. Write one with `openssl rand -hex 32`, and set "
            f"{TOKEN_VARIABLE} to its file on every host."
        )
    try:
        found = Path(path).read_text().strip()
    except (OSError, ValueError) as error:
        raise ResourceError(f"Cannot read {TOKEN_VARIABLE}: {one_line(error)}") from None
    if not found:
        raise ResourceError(f"{TOKEN_VARIABLE} names {path}, which is empty.")
    if not (found.isascii() and found.isprintable()):
        raise ResourceError(f"{TOKEN_VARIABLE} names {path}, which should hold one line of ASCII.")
    return found


def fingerprint(checkpoint: Checkpoint) -> str:
    """Returns a hash that is the same on two hosts only if their files give the same answers."""
    found, weights = checkpoint.provenance(""), checkpoint.weights
    # A revision names every byte. A folder has none, so its bytes are read.
    content = [weights.backbone.source.revision or weights.hashed().sha256]
    if weights.backbone.source.revision and not checkpoint.source.revision:
        # The base need not have been downloaded, so only the folder's own files are read.
        files = [part.file for part in (weights.head, weights.scorer) if part and part.file]
        files += [weights.adapter.folder / name for name in (lora.CONFIG, lora.WEIGHTS) if weights.adapter]
        own = [file for file in files if file.is_relative_to(checkpoint.source.folder) and file.is_file()]
        content += map(documents.file_digest, own)
    # The prompts' hash covers only short questions of two options. These are the files' own, whatever the engine.
    family = checkpoint.family
    rules = [family.temperature, family.max_options, family.weights.context_limit]
    return documents.digest([found.model_id, *content, found.tokenizer_revision, found.prompt_sha256, rules])


class Head:
    """Each method raises `httpx.TransportError` if the head cannot be reached."""

    def __init__(self, address: str) -> None:
        self.host, self.port = split(address)
        self.address, headers = f"{self.host}:{self.port}", {"authorization": f"Bearer {token()}"}
        self._client = httpx.Client(base_url=f"http://{self.address}", headers=headers, trust_env=False)

    def get(self, path: str, timeout: float | httpx.Timeout = 10, **query: str) -> httpx.Response:
        reply = self._client.get(path, params=query, timeout=timeout)
        if reply.status_code == httpx.codes.UNAUTHORIZED:
            raise ResourceError(f"{self.address} refuses this token. {TOKEN_VARIABLE} must name a copy of the head's.")
        return reply

    def describe(self) -> Description:
        try:
            return Description.model_validate_json(self.get("/").content)
        except ValidationError:
            raise ResourceError(
                f"{self.address} is not a head of this Sayso's version. Give the address that `sayso serve` prints."
            ) from None

    def counts_in(self, node: str) -> bool:
        """Says whether the head's Ray has this node, and takes it for alive."""
        return self.get("/node", _NODE_SECONDS, id=node).is_success

    def check_model(self, name: str, checkpoint: Checkpoint) -> None:
        if fingerprint(checkpoint) != self.describe().models[name].fingerprint:
            raise CheckpointError(
                f"{checkpoint.source.name} has other weights, another config or another tokenizer on this host than "
                f"on the head, {self.host}. Copy the head's files."
            )
