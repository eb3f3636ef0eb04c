"""A real S3 server, SeaweedFS, with one bucket."""

import json
import secrets
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.commands import free_port
from tests.helm.chart import eventually, running

BUCKET = "models"


@dataclass
class Bucket:
    client: object
    # The variables with which Sayso reaches it.
    env: dict[str, str]

    def upload(self, folder, prefix, bucket=BUCKET):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.client.upload_file(path, bucket, f"{prefix}/{path.relative_to(folder)}")
        return f"s3://{bucket}/{prefix}"


@contextmanager
def running_bucket(folder, host="127.0.0.1"):
    """The bucket `models` needs the key, and anyone may read the bucket `public`."""
    key, secret, port = secrets.token_hex(8), secrets.token_hex(16), free_port()
    identities = [
        {"name": "owner", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]},
        {"name": "anonymous", "actions": ["Read:public", "List:public"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    ports = [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    flags = (
        *(f"-dir={folder}", f"-ip={host}", *ports, "-master.telemetry=false", "-master.volumeSizeLimitMB=256"),
        *("-master.raftHashicorp", "-volume.max=32", "-s3", f"-s3.config={folder}/s3.json", f"-s3.port={port}"),
        *(f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"),
        *(f"-filer.localSocket={folder}/filer.sock", f"-s3.localSocket={folder}/s3.sock"),
    )
    url = f"http://{host}:{port}"
    options = {"aws_access_key_id": key, "aws_secret_access_key": secret, "region_name": "us-east-1"}
    client = boto3.client("s3", endpoint_url=url, config=Config(retries={"total_max_attempts": 1}), **options)

    def has_buckets():
        with suppress(BotoCoreError, ClientError):
            for name in {BUCKET, "public"} - {found["Name"] for found in client.list_buckets()["Buckets"]}:
                client.create_bucket(Bucket=name)
            return client.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 4096)

    with running("weed", "server", *flags, log=folder / "weed.log"):
        eventually(has_buckets, (folder / "weed.log").read_text)
        yield Bucket(client, {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret})
