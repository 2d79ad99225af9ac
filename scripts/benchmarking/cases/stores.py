"""An S3 server on loopback, as the tests start it, for the cases that need a bucket."""

import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

SERVER = Path(__file__).resolve().parents[2] / "tests/remote/s3_server.py"
BUCKET = "benchmark"


@contextmanager
def bucket():
    """Yield a client of an empty bucket. Child processes find the same server, and can find no other."""
    import boto3

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    with subprocess.Popen([sys.executable, SERVER, "--bare"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        os.environ |= {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{int(server.stdout.readline())}",
            "AWS_ACCESS_KEY_ID": "dummy-access-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        client = boto3.client("s3")
        client.create_bucket(Bucket=BUCKET)
        yield client


def clear(client, prefix):
    for each in client.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", []):
        client.delete_object(Bucket=BUCKET, Key=each["Key"])


def gather_ratios(field, local, rounds=21):
    """Return the median, least and greatest ratio of `field`'s speed to `local`'s, in random batches of 256 rows."""
    batches = np.random.default_rng(0).integers(len(local), size=(1000, 256))

    def seconds(rows):
        start = time.perf_counter()
        for batch in batches:
            rows[batch]
        return time.perf_counter() - start

    seconds(field), seconds(local)
    ratios = [seconds(local) / seconds(field) for _ in range(rounds)]
    return statistics.median(ratios), min(ratios), max(ratios)
