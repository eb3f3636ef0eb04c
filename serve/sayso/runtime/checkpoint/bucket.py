"""Downloads from an S3 bucket, or from any store that speaks S3's protocol.

A bucket has no commits. Its revision is a hash of the names, sizes and ETags of the objects under the model's prefix.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sayso.errors import CheckpointError, DataError, SaysoError, one_line
from sayso.runtime.checkpoint.busy import retry_while_busy

MAX_OBJECTS = 10_000
_METADATA_VARIABLE = "AWS_EC2_METADATA_DISABLED"
# The size and the ETag of each object, by its name below the prefix.
Listing = dict[str, tuple[int, str]]


def download(url: str, revision: str | None, patterns: list[str]) -> Path:
    """Returns the download's folder. A revision whose files are in the cache needs no connection."""
    with _explaining(f"Model {url}", CheckpointError):
        return retry_while_busy(lambda: _download(url, revision, patterns), _status, "bucket", url)


def read_object(url: str, most_bytes: int) -> bytes:
    """Returns the start of one object, or all of it if it is short enough."""
    bucket, _, key = url.removeprefix("s3://").partition("/")

    def read() -> bytes:
        with closing(_client()) as client:
            return bytes(client.get_object(Bucket=bucket, Key=key)["Body"].read(most_bytes))

    with _explaining(url, DataError):
        return retry_while_busy(read, _status, "bucket", url)


def read_listing(folder: Path) -> Listing:
    """Returns every object of the revision that `folder` is for, downloaded or not."""
    listing: Listing = json.loads(folder.with_suffix(".json").read_bytes())
    return listing


def _download(url: str, revision: str | None, patterns: list[str]) -> Path:
    from filelock import FileLock
    from huggingface_hub import cached_assets_path

    cache = cached_assets_path("sayso", "buckets", hashlib.sha256(url.encode()).hexdigest()[:16])
    if not (revision and (cache / f"{revision}.json").is_file()):
        revision = _pin(url, revision, cache)
    folder = cache / revision
    # Replicas that share a cache take turns, so each file is downloaded once.
    with FileLock(cache / f"{revision}.lock"):
        folder.mkdir(exist_ok=True)
        for name, (size, etag) in read_listing(folder).items():
            if any(fnmatchcase(name, pattern) for pattern in patterns) and not (folder / name).is_file():
                _download_object(url, name, size, etag, folder)
    return folder


def _pin(url: str, expected: str | None, cache: Path) -> str:
    """Saves the prefix's listing in the cache, and returns its revision."""
    from filelock import FileLock

    text = json.dumps(_list(url), sort_keys=True)
    revision = hashlib.sha256(text.encode()).hexdigest()[:40]
    if expected not in (None, revision):
        raise CheckpointError(
            f"Model {url} has no revision {expected}: the files that are there now are revision {revision}."
        )
    with FileLock(cache / f"{revision}.json.lock"):
        (draft := cache / f"{revision}.json.partial").write_text(text)
        draft.replace(cache / f"{revision}.json")
    return revision


def _list(url: str) -> Listing:
    bucket, prefix = _split(url)
    listing: Listing = {}
    with closing(_client()) as client:
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            # Consoles store an empty object, whose name ends in a slash, for each folder.
            files = [found for found in page.get("Contents", ()) if not found["Key"].endswith("/")]
            listing |= {found["Key"].removeprefix(prefix): (found["Size"], found["ETag"]) for found in files}
            if len(listing) > MAX_OBJECTS:
                raise CheckpointError(f"Model {url} has over {MAX_OBJECTS:,} objects. Name one model's own prefix.")
    if not listing:
        raise CheckpointError(f"Model {url} has no files. Name the prefix that holds them, and not one of the files.")
    for name in listing:
        if name.startswith("/") or ".." in name.split("/"):
            raise CheckpointError(f"Model {url} has an object named {name!r}, which leaves the model's folder.")
    return listing


def _download_object(url: str, name: str, size: int, etag: str, folder: Path) -> None:
    from huggingface_hub.utils.tqdm import tqdm

    bucket, prefix = _split(url)
    draft = folder.with_suffix(".partial")
    with closing(_client()) as client:
        with draft.open("wb") as file, tqdm(desc=name, total=size, unit="B", unit_scale=True, delay=2) as progress:
            client.download_fileobj(bucket, prefix + name, file, Callback=progress.update)
        # The ETag is read afterwards, so that a change during the download is noticed too.
        if client.head_object(Bucket=bucket, Key=prefix + name)["ETag"] != etag:
            draft.unlink()
            raise CheckpointError(f"Model {url}: {name} has changed in the bucket since revision {folder.name}.")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    draft.replace(folder / name)


def _split(url: str) -> tuple[str, str]:
    """Returns the bucket and the prefix, which is empty or ends in a slash."""
    bucket, _, prefix = f"{url}/".removeprefix("s3://").partition("/")
    return bucket, prefix


def _client() -> Any:
    """Reads AWS's own variables and files. If it finds no credentials, it signs nothing."""
    import boto3
    import botocore.session
    from botocore.config import Config

    session = botocore.session.Session()
    if os.environ.get(_METADATA_VARIABLE, "").lower() != "false":
        # These two ask a cloud's metadata address for credentials.
        for provider in ("iam-role", "container-role"):
            session.get_component("credential_provider").remove(provider)
    signature = None if session.get_credentials() else botocore.UNSIGNED
    # The mode "auto", which a user's own config may name, would ask that address for the region.
    config = Config(defaults_mode="standard", signature_version=signature, retries={"total_max_attempts": 3})
    return boto3.Session(botocore_session=session).client("s3", config=config)


def _status(error: BaseException | None) -> int:
    from botocore.exceptions import ClientError

    return int(error.response["ResponseMetadata"]["HTTPStatusCode"]) if isinstance(error, ClientError) else 0


@contextmanager
def _explaining(what: str, kind: type[SaysoError]) -> Iterator[None]:
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except ClientError as error:
        advice = ""
        if _status(error) in (401, 403):
            advice = (
                " Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. To use the machine's own role, "
                f"set {_METADATA_VARIABLE}=false."
            )
        raise kind(f"{what} could not be downloaded ({one_line(error)}).{advice}") from error
    except (BotoCoreError, Boto3Error, OSError, ValueError) as error:
        raise kind(f"{what} could not be downloaded ({one_line(error)}).") from error
