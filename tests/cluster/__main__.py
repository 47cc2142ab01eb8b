"""`make test-cluster`: runs chat load on real pods, through an upgrade, scaling, a dead node and restarts.

It uses only the context that it is given, in a new namespace that it deletes afterwards. Exits 1 if a turn fails.
"""

import argparse
import base64
import json
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.models import write_tiny_model
from tests.support.programs import ROOT
from tests.support.releases import RELEASES, chart_of_release

CHART = "deploy/helm/warmturn"
# Sets the pod's interface down. Unlike a kill, that closes no socket, just as when its node dies.
CUT_OFF = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sh22x', b'eth0', 0))"
SMALL = {"requests": {"cpu": "50m", "memory": "256Mi"}}
VALUES = {
    "profile": "cpu",
    "model": "/tiny",
    "resources": {**SMALL, "limits": {"cpu": "1", "memory": "2Gi"}},
    "persistence": {"models": {"enabled": False}, "caches": {"size": "1Gi"}},
    "store": {"bundled": {"size": "1Gi", "resources": SMALL}},
    "server": {
        "kvMemory": "64MiB",
        "kvDisk": "256MiB",
        "extraVolumes": [{"name": "tiny", "configMap": {"name": "tiny"}}],
        "extraVolumeMounts": [{"name": "tiny", "mountPath": "/tiny"}],
    },
}


class Cluster:
    def __init__(self, options, folder):
        self._options, self._folder, self.namespace = options, folder, f"warmturn-test-{secrets.token_hex(3)}"
        self._config = ["--kubeconfig", options.kubeconfig] if options.kubeconfig else []

    def kubectl(self, *arguments, given=None):
        return _run(
            "kubectl", *self._config, "--context", self._options.context, "-n", self.namespace, *arguments, given=given
        )

    def install(self, chart, image, **more):
        repository, _, tag = image.rpartition(":")
        values = {**VALUES, "image": {"repository": repository, "tag": tag}, **more}
        place = [*self._config, "--kube-context", self._options.context, "-n", self.namespace]
        files = [f"--values={path}" for path in ("-", *self._options.values)]
        _run("helm", *place, "upgrade", "--install", "warmturn", chart, *files, given=json.dumps(values))
        self.wait_until_settled()

    def wait_until_settled(self):
        for workload in ("statefulset/warmturn-store", "statefulset/warmturn", "deployment/warmturn-proxy"):
            self.kubectl("rollout", "status", workload, "--timeout=15m")

    def create(self, kind, name, **content):
        self.kubectl(
            "create",
            "-f",
            "-",
            given=json.dumps({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **content}),
        )

    def start_load(self):
        key = base64.b64decode(self.kubectl("get", "secret", "warmturn-keys", "-o=jsonpath={.data.api-key}")).decode()
        command = ["python", "-c", Path(__file__).with_name("load.py").read_text(), "warmturn:50051", key]
        container = {
            "name": "load",
            "image": self._options.image,
            "imagePullPolicy": "IfNotPresent",
            "command": command,
        }
        self.create(
            "Pod", "load", spec={"containers": [container], "restartPolicy": "Never", "enableServiceLinks": False}
        )
        self.kubectl("wait", "pod/load", "--for=condition=Ready", "--timeout=5m")

    def cut_off(self, pod):
        (as_root := self._folder / "root.json").write_text(
            '{"securityContext": {"runAsUser": 0, "runAsNonRoot": false}}'
        )
        how = (
            f"--image={self._options.image}",
            "--image-pull-policy=IfNotPresent",
            "--profile=netadmin",
            f"--custom={as_root}",
        )
        self.kubectl("debug", pod, *how, "--", "python", "-c", CUT_OFF)
        self.kubectl("wait", f"pod/{pod}", "--for=condition=Ready=false", "--timeout=2m")

    def progress(self, is_enough):
        """Returns the load's first report that `is_enough`, and exits if a turn has failed or none ends."""
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline:
            if line := self.kubectl("logs", "load", "--tail=1"):
                if (report := json.loads(line))["failures"]:
                    sys.exit(f"Turns failed: {report}")
                if is_enough(report):
                    return report
            time.sleep(1)
        sys.exit(f"A session is stuck: {line}")

    @contextmanager
    def stage(self, name):
        """Runs the block, after which each session must have more turns."""
        started_at = time.monotonic()
        yield
        before = self.progress(lambda _: True)["turns"]
        report = self.progress(lambda now: all(new >= old + 3 for old, new in zip(before, now["turns"], strict=True)))
        seconds, count = time.monotonic() - started_at, sum(report["turns"])
        print(
            f"{name}: {seconds:.0f} s, {count} turns so far, the longest {report['longest']} s",
            flush=True,
        )


def _run(*command, given=None):
    result = subprocess.run(list(map(str, command)), input=given, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed: {result.stderr}")
    return result.stdout


def check(cluster, options, folder):
    cluster.kubectl("create", "configmap", "tiny", f"--from-file={write_tiny_model(folder / 'tiny')}")
    # On one node every pod can mount it.
    claim = {"accessModes": [options.access_mode], "resources": {"requests": {"storage": "1Gi"}}}
    cluster.create("PersistentVolumeClaim", "shared", spec=claim)

    def install(count):
        cluster.install(
            ROOT / CHART, options.image, replicaCount=count, sharedCache={"existingClaim": "shared", "size": "512Mi"}
        )

    with cluster.stage(f"Installing {RELEASES[-1]}"):
        cluster.install(chart_of_release(RELEASES[-1], folder), options.release_image)
        cluster.start_load()
    with cluster.stage("Upgrading to the new store format"):
        cluster.kubectl("exec", "load", "--", "touch", "/tmp/pause")
        cluster.progress(lambda now: now["is_paused"])
        cluster.kubectl("delete", "statefulset", "warmturn", "--cascade=foreground")
        install(2)
        cluster.kubectl("exec", "load", "--", "rm", "/tmp/pause")
    with cluster.stage("Replacing the pods one at a time"):
        cluster.kubectl("rollout", "restart", "statefulset/warmturn")
        cluster.wait_until_settled()
    for count in (1, 3):
        with cluster.stage(f"Scaling to {count}"):
            install(count)
    for pod in ("warmturn-0", "warmturn-2"):
        with cluster.stage(f"Cutting {pod} off"):
            cluster.cut_off(pod)
    with cluster.stage("Replacing both"):
        cluster.kubectl("delete", "pod", "warmturn-0", "warmturn-2")
        cluster.wait_until_settled()
    with cluster.stage("Scaling to 1"):
        install(1)
    with cluster.stage("Restarting the proxies"):
        old = cluster.kubectl("get", "pods", "-l", "app.kubernetes.io/component=proxy", "-o=name").split()
        cluster.kubectl("rollout", "restart", "deployment/warmturn-proxy")
        cluster.wait_until_settled()
        cluster.kubectl("wait", "--for=delete", *old, "--timeout=45s")  # their grace period is longer
    with cluster.stage("Restarting the store"):
        cluster.kubectl("delete", "pod", "warmturn-store-0")
        cluster.wait_until_settled()
    cluster.kubectl("exec", "load", "--", "touch", "/tmp/stop")
    report = cluster.progress(lambda now: not now["is_running"])
    print(f"{sum(report['turns'])} turns, none failed, and each is stored once. Caches: {report['sources']}")
    if not report["sources"].get("remote"):
        sys.exit("No turn got its cache from the tier that replicas share")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", required=True, help="Of the cluster, such as kind-warmturn.")
    parser.add_argument("--kubeconfig", help="Default: kubectl's.")
    parser.add_argument("--image", required=True, help="REPOSITORY:TAG of this code's cpu image.")
    parser.add_argument("--release-image", required=True, help=f"The same for {RELEASES[-1]}.")
    parser.add_argument("--values", action="append", default=[], help="More chart values, such as other images.")
    parser.add_argument(
        "--access-mode", default="ReadWriteOnce", help="Of the shared cache. With several nodes, ReadWriteMany."
    )
    parser.add_argument("--keep", action="store_true", help="Leave the namespace, to look into a failure.")
    options = parser.parse_args()
    if not options.context:
        parser.error("--context is empty, which would mean the current context")
    with tempfile.TemporaryDirectory() as scratch:
        cluster = Cluster(options, Path(scratch))
        cluster.kubectl("create", "namespace", cluster.namespace)
        print(f"In the namespace {cluster.namespace}", flush=True)
        try:
            check(cluster, options, Path(scratch))
        finally:
            if not options.keep:
                cluster.kubectl("delete", "namespace", cluster.namespace, "--wait=false")
