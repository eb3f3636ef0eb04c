"""release-manifest.json: every file that it lists is hashed before anything is loaded."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from sayso.runtime.checkpoint.source import Source

MANIFEST = "release-manifest.json"
# A whole model's weights are checked later, because they are downloaded only when an engine loads them.
_WEIGHTS = re.compile(r"model[^/]*\.safetensors")


def is_present(source: Source) -> bool:
    return (source.folder / MANIFEST).exists()


def verify(source: Source, *, weights: bool = False) -> str | None:
    """Checks a whole model's `weights`, or all the other listed files. Returns the release's id, if it has one."""
    if not is_present(source):
        return None
    release_id, listed = _read(source)
    source.fetch(names := [name for name in listed if bool(_WEIGHTS.fullmatch(name)) == weights])
    for name in names:
        _verify_file(source, name, listed[name])
    return release_id


def require_listed(source: Source, names: Iterable[str]) -> None:
    listed = set(map(PurePosixPath, _read(source)[1]))
    for name in names:
        if PurePosixPath(name) not in listed:
            raise source.refuse(MANIFEST, f"files does not list {name}, so it cannot be verified")


def _read(source: Source) -> tuple[str, dict[str, object]]:
    manifest = source.read_json(MANIFEST)
    release_id, files = manifest.get("release_id"), manifest.get("files")
    if not isinstance(release_id, str) or not release_id:
        raise source.refuse(MANIFEST, "release_id should be a non-empty string")
    if not isinstance(files, dict) or not files:
        raise source.refuse(MANIFEST, "files should map each file's name to its SHA-256")
    for name in files:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or "\\" in name or "\0" in name:
            raise source.refuse(MANIFEST, f"the name {name!r} leaves the release's folder")
    return release_id, files


def _verify_file(source: Source, name: str, expected: object) -> None:
    path = source.folder / name
    if not path.resolve().is_relative_to(_root(source.folder).resolve()):
        raise source.refuse(name, "is a link that leaves the release's folder")
    if not path.is_file():
        raise source.refuse(name, f"is listed in {MANIFEST} but is missing")
    try:
        with path.open("rb") as file:
            actual = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise source.refuse(name, f"cannot be read ({error.strerror})") from None
    if not isinstance(expected, str) or actual != expected.lower():
        raise source.refuse(name, f"its SHA-256 differs from the one in {MANIFEST}; download it again")


def _root(folder: Path) -> Path:
    """Returns the folder that links may not leave. A download from the hub is made of links into the hub's cache."""
    snapshots = (up for up in folder.parents if up.name == "snapshots" and up.parent.name.startswith("models--"))
    return next((up.parents[1] for up in snapshots), folder)
