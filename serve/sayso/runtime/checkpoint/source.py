"""A hub name, a bucket's prefix or a folder, pinned to files that will not change."""

import dataclasses
import glob
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from sayso.errors import CheckpointError, one_line
from sayso.operation.settings import is_bucket
from sayso.runtime.checkpoint import bucket, hub

# `sayso learn --tune` leaves this in the folder that it writes.
TUNING_FILE = "sayso_tuning.json"
# Enough to detect the format and to build prompts; weights come later, if at all.
_DESCRIPTIVE_FILES = ["*.json", "*.jinja", "merges.txt", "*.model", "readout.safetensors"]
_DESCRIPTIVE_FILES += ["head.pt", "head.safetensors", "helper/shim.py", "prompt.py"]
# The other files that transformers builds a tokenizer from, where there is no tokenizer.json.
_VOCABULARIES = ["*vocab*.txt", "*merges.txt", "*dict.txt", "*.codes", "*.spm", "*.tokenizer", "*tokenizer.model.*"]
# A hub name may go on with a folder inside the repository.
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def is_commit(revision: object) -> bool:
    return isinstance(revision, str) and re.fullmatch("[0-9a-f]{40}", revision) is not None


@dataclass(frozen=True, slots=True)
class Source:
    # The hub name, the s3:// URL, or the folder's absolute path.
    name: str
    # None for a folder.
    revision: str | None
    folder: Path

    def inside(self, name: str) -> Self:
        """Returns one of its folders, for reading the small files there."""
        return dataclasses.replace(self, name=f"{self.name}/{name}", folder=self.folder / name)

    def fetch(self, files: Iterable[str]) -> None:
        """Downloads those of `files` that the hub or the bucket has and the cache lacks."""
        self._download([glob.escape(name) for name in files if not (self.folder / name).is_file()])

    def with_vocabulary(self) -> Self:
        """Downloads what stands in for a missing tokenizer.json. Without it, transformers makes an empty tokenizer."""
        if not (self.folder / "tokenizer.json").is_file():
            # The hub warns if no pattern matches, so those of the files that are here already go along.
            self._download(_DESCRIPTIVE_FILES + _VOCABULARIES)
        return self

    def _download(self, patterns: list[str]) -> None:
        if self.revision and patterns:
            download = bucket.download if is_bucket(self.name) else hub.download
            download(self.name, self.revision, patterns)

    def has(self, name: str) -> bool:
        """For a hub model, this is false until the file has been fetched."""
        return name in bucket.read_listing(self.folder) if is_bucket(self.name) else (self.folder / name).is_file()

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            raise self.refuse(name, "the file is missing") from None
        except (OSError, ValueError) as error:
            raise self.refuse(name, f"cannot be read as JSON ({one_line(error)})") from None
        if not isinstance(value, dict):
            raise self.refuse(name, "should hold a JSON object")
        return value

    def optional_json(self, name: str) -> dict[str, Any]:
        return self.read_json(name) if (self.folder / name).is_file() else {}

    def date(self, name: str) -> str:
        """Returns the day on which a file was written here. Checkpoints record no date of their own."""
        return datetime.fromtimestamp((self.folder / name).stat().st_mtime, UTC).date().isoformat()

    @property
    def id(self) -> str:
        """Names the model without reading it whole. A folder's is a hash of samples, so it can miss a change."""
        if is_bucket(self.name):
            return f"bucket:{self.revision}"
        if self.revision:
            return f"{self.name}@{self.revision}"
        digest = hashlib.sha256()
        for path in sorted(self.folder.rglob("*.safetensors")):
            with path.open("rb") as file:
                size = path.stat().st_size
                for sample in range(_SAMPLES):
                    file.seek(size * sample // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
        return f"folder:{digest.hexdigest()}"

    def refuse(self, file: str, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.name}: {file}: {reason.rstrip('.')}.")


def resolve(name: str, revision: str | None = None) -> Source:
    """Pins `name`, and fetches the small files that describe it."""
    if is_bucket(name):
        if revision and not is_commit(revision):
            raise CheckpointError(f"{name} is in a bucket, so its revision is the 40 digits that sayso inspect prints.")
        folder = bucket.download(name.rstrip("/"), revision, _DESCRIPTIVE_FILES)
        return Source(name.rstrip("/"), folder.name, folder).with_vocabulary()
    path = Path(name).expanduser()
    if path.is_dir():
        if revision:
            raise CheckpointError(f"{name} is a folder, so it has no revision. Leave the revision out.")
        return Source(str(path.resolve()), None, path.resolve())
    if path.exists() or not _HUB_NAME.fullmatch(name):
        raise CheckpointError(
            f"Model {name} is neither a folder nor a hub name like owner/model, nor s3://BUCKET/PREFIX."
        )
    snapshot, (repository, inner) = hub.download(name, revision, _DESCRIPTIVE_FILES), hub.split(name)
    if not (snapshot / inner).is_dir():
        raise CheckpointError(f"Model {repository} has no model in a folder named {inner.rstrip('/')}.")
    return Source(name, snapshot.name, snapshot / inner).with_vocabulary()
