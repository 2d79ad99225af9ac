"""Copying a dataset to and from an S3 server on loopback, which is started as the tests start it."""

import filecmp
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from benchmarking.case import MMAPTOOL, Case, sync, timed
from benchmarking.cases.arrays import dataset

SERVER = Path(__file__).resolve().parents[3] / "tests/remote/s3_server.py"
BUCKET = "benchmark"


@contextmanager
def bucket():
    """Run a server with an empty bucket. Child processes find the same server, and can find no other."""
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
        boto3.client("s3").create_bucket(Bucket=BUCKET)
        yield


def stored_dataset(folder, rows):
    """Return a dataset, once a copy of it is in the bucket under its own name."""
    source = dataset(folder, rows)
    subprocess.run([MMAPTOOL, "copy", source, f"s3://{BUCKET}/{source.name}"], check=True, capture_output=True)
    return source


def transfer_manager():
    import boto3.s3.transfer

    return boto3.s3.transfer.create_transfer_manager(boto3.client("s3"), boto3.s3.transfer.TransferConfig())


def files_of(folder):
    return [path.relative_to(folder) for path in [folder / "manifest.json", *folder.glob("data/*")]]


def boto3_download(source, output):
    (output / "data").mkdir(parents=True)
    with timed(), transfer_manager() as manager:
        downloads = [manager.download(BUCKET, f"{source.name}/{name}", str(output / name)) for name in files_of(source)]
        for download in downloads:
            download.result()
        sync(output)


def boto3_upload(source, output):
    with timed(), transfer_manager() as manager:
        for upload in [manager.upload(str(source / name), BUCKET, f"boto3/{name}") for name in files_of(source)]:
            upload.result()


def empty_destination():
    import boto3

    boto3.resource("s3").Bucket(BUCKET).objects.filter(Prefix="out/").delete()


def same_files(ours, theirs):
    assert all(filecmp.cmp(ours / name, theirs / name, shallow=False) for name in files_of(theirs))


CASES = {
    "upload": Case(
        "`copy` to S3",
        dataset,
        (5_000, 500_000),
        command=lambda source, _: ["copy", source, f"s3://{BUCKET}/out"],
        peers={"boto3": boto3_upload},
        around=bucket,
        reset=empty_destination,
    ),
    "download": Case(
        "`copy` from S3",
        stored_dataset,
        (5_000, 500_000),
        command=lambda source, output: ["copy", f"s3://{BUCKET}/{source.name}", output],
        peers={"boto3": boto3_download},
        check=same_files,
        around=bucket,
    ),
}
HELD_OUT = {}
