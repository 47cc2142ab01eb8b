"""A real S3 server on loopback: SeaweedFS."""

import json
import subprocess
from contextlib import suppress

import obstore
import requests
from obstore.store import S3Store

from tests.support.programs import eventually, free_port, program

KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret", "AWS_REGION": "us-east-1"}


class S3:
    """A server gets `env`, and a URL under s3://caches."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        self.env = KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['s3.port']}"}

    def store(self, prefix):
        config = {name.lower(): value for name, value in self.env.items()}
        return S3Store(
            "caches", prefix=prefix, config=config, client_options={"allow_http": True}, retry_config={"max_retries": 0}
        )

    def __enter__(self):
        credentials = [{"accessKey": KEYS["AWS_ACCESS_KEY_ID"], "secretKey": KEYS["AWS_SECRET_ACCESS_KEY"]}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = [
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-dir=.",
            "-s3",
            "-s3.config=s3.json",
            "-master.telemetry=false",
        ]
        options += ["-volume.max=64", "-master.volumeSizeLimitMB=1024", "-master.raftHashicorp", "-s3.port.iceberg=0"]
        options += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        options += [f"-{name}={port}" for name, port in self._ports.items()]
        with (self._folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [program("weed"), "server", *options], cwd=self._folder, stdout=log, stderr=log
            )
        try:
            eventually(self._takes_objects, 90)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _takes_objects(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()[-2000:]
        with suppress(OSError, obstore.exceptions.BaseError):
            requests.post(f"http://127.0.0.1:{self._ports['filer.port']}/buckets/caches/", timeout=5)
            return self.store("probe").put("object", b"x" * 100_000)
        return False
