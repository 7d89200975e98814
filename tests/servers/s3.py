"""SeaweedFS, a real S3 server. Use it only in a namespace that has nothing but loopback."""

import contextlib
import json
import os
import random
import subprocess
import time
from pathlib import Path

import botocore.config
import botocore.session

VARIABLES = {
    "AWS_ACCESS_KEY_ID": "made-up",
    "AWS_SECRET_ACCESS_KEY": "made-up-too",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
}


class Server:
    """It has the bucket `news`, and keeps its data in `folder` from one start to the next."""

    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        self.folder.mkdir(exist_ok=True)
        keys = {"accessKey": VARIABLES["AWS_ACCESS_KEY_ID"], "secretKey": VARIABLES["AWS_SECRET_ACCESS_KEY"]}
        user = {"name": "user", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "users.json").write_text(json.dumps({"identities": [user]}))
        # It names sockets in /tmp after its ports, so two servers need different ones even in two namespaces.
        self.port = random.randrange(10_000, 20_000, 4)
        os.environ.update(VARIABLES, AWS_ENDPOINT_URL=f"http://127.0.0.1:{self.port}")
        once = botocore.config.Config(retries={"total_max_attempts": 1}, read_timeout=5)
        self.client = botocore.session.get_session().create_client("s3", config=once)

    def start(self):
        options = [f"-dir={self.folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        options += ["-volume.max=40", "-master.volumeSizeLimitMB=64", "-volume.preStopSeconds=0"]
        options += ["-volume.minFreeSpace=0", "-s3", f"-s3.config={self.folder / 'users.json'}"]
        options += [
            f"-{part}.port={self.port + n}" for n, part in enumerate(("s3", "master", "volume", "filer"))
        ]
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                ["weed", "server", *options], stdout=log, stderr=log, cwd=self.folder
            )
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(Exception):
                self.client.create_bucket(Bucket="news")
            with contextlib.suppress(Exception):
                self.client.put_object(Bucket="news", Key="ready", Body=bytes(100_000))
                self.client.get_object(Bucket="news", Key="ready")["Body"].read()
                return self
            assert self.process.poll() is None and time.monotonic() < deadline, (
                self.folder / "log"
            ).read_text()[-3000:]
            time.sleep(0.5)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def keys(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket="news", Prefix=prefix)
        return [each["Key"] for page in pages for each in page.get("Contents", [])]
