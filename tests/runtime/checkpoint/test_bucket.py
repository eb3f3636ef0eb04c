"""Models in a bucket, against a real S3 server on loopback."""

import hashlib
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from botocore.exceptions import ClientError

from sayso import Decider
from sayso.errors import CheckpointError, SettingsError
from sayso.runtime.checkpoint import bucket as buckets
from sayso.runtime.checkpoint.source import resolve
from tests import samples
from tests.bucket import BUCKET, running_bucket
from tests.commands import assert_fails_in_one_line, free_port, sayso
from tests.fitting.parts import file_for, fit_for, wide
from tests.head_families import with_only_vocab_txt
from tests.oracle import FLOAT32, assert_agrees


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_bucket(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def new_machine(monkeypatch, tmp_path_factory):
    """Returns a function that empties the download cache."""
    return lambda: monkeypatch.setattr(
        "huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path_factory.mktemp("c")
    )


@pytest.fixture
def bucket(server, monkeypatch, new_machine):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in (server.env | dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), "")).items():
        monkeypatch.setenv(name, value)
    new_machine()
    return server


def forget_the_key(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_an_adapter_and_its_base_from_a_bucket_give_the_oracle_s_answer(bucket, llama, jade_llama, oracle_for):
    adapter, base = bucket.upload(jade_llama, "team a/jade"), bucket.upload(llama, "team a/base")
    # This shares the start of the base's name, and is no part of it.
    bucket.client.put_object(Bucket=BUCKET, Key="team a/base-2/config.json", Body=b"?")
    with Decider(f"{adapter}/", base_model=base, engine="transformers") as decider:
        decision = decider.decide("The box was wet.", {"q": samples.choice(5)})
        assert (decision.model, decider.provenance.base_model) == (adapter, base)
    assert_agrees(
        decision.answers["q"], oracle_for(jade_llama).probabilities("The box was wet.", samples.choice(5)), FLOAT32
    )


def test_vocab_txt_is_fetched_only_in_place_of_tokenizer_json(bucket, release_of, open_checkpoint, copy_of):
    folder = with_only_vocab_txt(copy_of(release_of("nli-bert")))
    alone = open_checkpoint(bucket.upload(folder, "vocab/alone"))
    shutil.copy(release_of("nli-bert") / "tokenizer.json", folder)
    both = open_checkpoint(bucket.upload(folder, "vocab/both"))
    assert alone.provenance("transformers").prompt_sha256 == both.provenance("transformers").prompt_sha256
    # A cache that lacks the file must still be enough without a connection.
    assert not (both.source.folder / "vocab.txt").exists()


def test_weights_wait_until_they_are_needed_and_a_cached_revision_needs_no_server(
    bucket, llama, open_checkpoint, monkeypatch
):
    checkpoint = open_checkpoint(url := bucket.upload(llama, "lazy"))
    weights = checkpoint.source.folder / "model.safetensors"
    assert not weights.exists()
    with ThreadPoolExecutor(3) as replicas:
        list(replicas.map(lambda _: checkpoint.weights.fetch(), range(3)))
    assert weights.read_bytes() == (llama / "model.safetensors").read_bytes()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    open_checkpoint(url, revision=checkpoint.source.revision).weights.fetch()


def test_a_replica_that_starts_later_refuses_files_that_have_changed(bucket, llama, new_machine):
    from sayso_cluster.app import build

    url = bucket.upload(llama, "pinned")
    settings = build({"model": url, "base_model": "s3://models/base"})._bound_deployment.init_args[0]
    assert (settings.model, settings.base_model, settings.name) == (url, "s3://models/base", "pinned")
    described = resolve(url, settings.revision)

    bucket.client.put_object(Bucket=BUCKET, Key="pinned/model.safetensors", Body=b"other weights")
    with pytest.raises(CheckpointError, match=r"model\.safetensors has changed in the bucket"):
        described.fetch(["model.safetensors"])
    assert not (described.folder / "model.safetensors").exists()
    new_machine()
    with pytest.raises(CheckpointError, match=f"has no revision {settings.revision}: .* {resolve(url).revision}"):
        resolve(url, settings.revision)


def test_inspect_notices_an_upload_that_lacks_the_weights(bucket, llama):
    url = bucket.upload(llama, "interrupted")
    bucket.client.delete_object(Bucket=BUCKET, Key="interrupted/model.safetensors")
    assert_fails_in_one_line(sayso("inspect", url, **bucket.env), "model.safetensors: the file is missing")


def test_a_copy_is_the_same_model_and_a_cached_revision_does_not_excuse_a_wrong_name(bucket, llama):
    first, copy = resolve(bucket.upload(llama, "first")), resolve(bucket.upload(llama, "copy"))
    assert first.id == copy.id
    with pytest.raises(CheckpointError, match="has no files"):
        resolve("s3://models/misspelt", first.revision)


def test_a_busy_bucket_is_asked_again(bucket, llama, monkeypatch, caplog):
    url, refusals, list_objects = bucket.upload(llama, "busy"), [503], buckets._list

    def list_when_free(url):
        if refusals:
            raise ClientError({"ResponseMetadata": {"HTTPStatusCode": refusals.pop()}}, "ListObjectsV2")
        return list_objects(url)

    monkeypatch.setattr(buckets, "_list", list_when_free)
    assert resolve(url).read_json("config.json")["model_type"] == "llama"
    assert f"The bucket answered 503 for {url}" in caplog.text


def test_a_release_is_held_to_its_manifest(bucket, jade_llama, copy_of, open_checkpoint):
    release = copy_of(jade_llama)
    with (release / "vllm-adapter/adapter_model.safetensors").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(
        CheckpointError, match=r"s3://models/damaged: .*adapter_model\.safetensors: its SHA-256 differs"
    ):
        open_checkpoint(bucket.upload(release, "damaged"))


@pytest.mark.parametrize(
    ("url", "revision", "phrase"),
    [
        ("s3://models/nothing", None, "has no files"),
        ("s3://models/ready", None, "not one of the files"),
        ("s3://no-such-bucket/a", None, "NoSuchBucket"),
        ("s3://", None, "bucket name"),
        ("s3://models/a", "main", "40 digits"),
        ("gs://models/a", None, "s3://BUCKET/PREFIX"),
    ],
)
def test_a_wrong_name_says_what_is_wrong(bucket, url, revision, phrase):
    with pytest.raises(CheckpointError, match=phrase):
        resolve(url, revision)


def test_a_prefix_with_too_many_objects_is_refused(bucket, llama, monkeypatch):
    monkeypatch.setattr(buckets, "MAX_OBJECTS", 2)
    with pytest.raises(CheckpointError, match="over 2 objects"):
        resolve(bucket.upload(llama, "wide"))


@pytest.fixture
def metadata(bucket, monkeypatch):
    """Stands in for both of a cloud's metadata addresses, on loopback. Returns the paths that it was asked for."""
    asked = []
    role = {"AccessKeyId": bucket.env["AWS_ACCESS_KEY_ID"], "SecretAccessKey": bucket.env["AWS_SECRET_ACCESS_KEY"]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            credentials = json.dumps(role | {"Token": "", "Expiration": "2999-01-01T00:00:00Z"})
            self.wfile.write((credentials if self.path.endswith("/reader") else "reader").encode())

        def do_PUT(self):
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("AWS_DEFAULTS_MODE", "auto")
        forget_the_key(monkeypatch)
        yield asked
        server.shutdown()


@pytest.mark.parametrize("in_a_container", [False, True])
def test_no_metadata_address_is_asked_until_the_user_turns_that_on(
    bucket, metadata, llama, monkeypatch, in_a_container
):
    if in_a_container:
        address = os.environ["AWS_EC2_METADATA_SERVICE_ENDPOINT"]
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{address}container/reader")
    private, public = bucket.upload(llama, "private"), bucket.upload(llama, "open", "public")
    with pytest.raises(CheckpointError, match=r"AccessDenied.*AWS_EC2_METADATA_DISABLED=false"):
        resolve(private)
    assert resolve(public).read_json("config.json")["model_type"] == "llama"
    assert metadata == []

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    assert resolve(private).read_json("config.json")["model_type"] == "llama"
    assert ("/container/reader" in metadata) == in_a_container


@pytest.mark.long
def test_20_mb_of_fits_come_from_the_bucket_and_are_checked_against_weights_that_are_downloaded_later(
    bucket, llama, open_checkpoint, new_machine
):
    fits = [fit_for(f"wide {count}", wide(count), 256) for count in range(4090, 4097)]
    text, model = file_for(open_checkpoint(llama), *fits), bucket.upload(llama, "fitted")
    bucket.client.put_object(Bucket=BUCKET, Key="fits.json", Body=text.encode())
    url = f"s3://{BUCKET}/fits.json#sha256={hashlib.sha256(text.encode()).hexdigest()}"
    with Decider(model, calibration=url) as decider:
        assert (
            len(text) > 20e6 and decider.decide("A box.", {"q": wide(4096)}).answers["q"].x_fit == "learned:wide 4096"
        )
    new_machine()
    with pytest.raises(SettingsError, match="weights have another hash"):
        Decider(model, calibration=text.replace('"weights_sha256": "', '"weights_sha256": "0'))
    with pytest.raises(SettingsError, match=r"calibration: s3://models/absent.json could not be downloaded"):
        Decider(llama, calibration=f"s3://{BUCKET}/absent.json")
