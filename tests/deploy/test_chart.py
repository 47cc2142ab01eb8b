"""The chart before a real kube-apiserver, in a namespace at the restricted pod security level."""

import copy
import json
import os
import subprocess
from contextlib import ExitStack

import pytest

from tests.deploy.chart import CHART, helm_template, render
from tests.support.certificates import Authority
from tests.support.programs import eventually, free_port, program
from tests.support.releases import chart_of_release
from warmturn_server.sessions.store.interface import FORMAT_VERSION

pytestmark = pytest.mark.integration

CUSTOM = {
    "ServiceMonitor",
    "GRPCRoute",
    "HTTPRoute",
    "BackendTrafficPolicy",
    "BackendTLSPolicy",
    "DestinationRule",
    "VirtualService",
}
TLS = {"enabled": True, "existingSecret": "tls"}
NO_PROXY = {"haproxy": {"enabled": False}}
PROFILES = {
    "default": {},
    "cpu": {"profile": "cpu", "autoscaling": {"enabled": True}, "server": {"kvMemory": 1 << 30, "kvDisk": 0}},
    "larger": {"profile": "cpu", "resources": {"requests": {"cpu": 8, "memory": "32Gi"}}},
    "shared": {
        "sharedCache": {"existingClaim": "caches"},
        "store": {"type": "external", "url": "rediss://store:6379/1"},
    },
    "single": {"replicaCount": 1, "store": {"type": "embedded"}, "auth": {"apiKeys": False}, **NO_PROXY},
    "everything": {
        "tls": TLS | {"mutual": True},
        "store": {"type": "external", "url": "postgresql://chat@a,b/chat?sslmode=require", "existingSecret": "1234"},
        "sharedCache": {"url": "s3://caches/chat", "existingSecret": "5678", "size": "1Ti"},
        "serviceAccountName": "default",
        "huggingFace": {"token": "hf_x"},
        "http": {"enabled": True, "origins": ["https://a.example", "https://b.example"], "responseTtl": "7d"},
        "autoscaling": {"enabled": True},
        "serviceMonitor": {"enabled": True, "labels": {"release": "a"}},
        "dashboard": {"enabled": True},
        "tracing": {"endpoint": "http://collector:4317"},
        "persistence": {"storageClass": "fast", "models": {"existingClaim": "models"}, "caches": {"enabled": False}},
        "networkPolicy": {"clients": [{"podSelector": {"matchLabels": {"app": "web"}}}]},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "nodeSelector": {"pool": "gpu"},
        "resources": {"limits": {"memory": "64Gi"}},
        "podLabels": {"team": "a"},
        "podAnnotations": {"note": "a: b"},
        "imagePullSecrets": [{"name": "pull"}],
        "server": {"extraArgs": ["--max-batch=8"], "extraEnv": [{"name": "A", "value": "1"}], "preStopSeconds": 0},
    },
    "gateway": {
        "gateway": {"enabled": True, "parentRefs": [{"name": "g"}], "caConfigMap": "ca"}
        | {"hostnames": ["rpc.example"], "httpHostnames": ["api.example"]},
        "http": {"enabled": True},
        "tls": TLS,
        **NO_PROXY,
    },
    "istio": {
        "istio": {"enabled": True},
        "http": {"enabled": True},
        "persistence": {"models": {"enabled": False}},
        **NO_PROXY,
    },
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Gives a function that runs kubectl or helm against it."""
    folder = tmp_path_factory.mktemp("cluster")
    Authority().write(folder, "127.0.0.1")
    (folder / "tokens.csv").write_text("test-token,test,1,system:masters\n")
    etcd, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [
            {"name": "test", "cluster": {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.crt"}}
        ],
        "users": [{"name": "test", "user": {"token": "test-token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "chat"}}],
    }
    (folder / "config").write_text(json.dumps(config))
    options = {
        "etcd": f"--data-dir=etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peer} "
        f"--initial-advertise-peer-urls={peer} --initial-cluster=default={peer}",
        "kube-apiserver": f"--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
        f"--secure-port={port} --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv "
        "--service-account-key-file=tls.key --service-account-signing-key-file=tls.key --authorization-mode=RBAC "
        f"--service-account-issuer=https://127.0.0.1:{port} --endpoint-reconciler-type=none "
        "--service-cluster-ip-range=10.96.0.0/24",
    }

    def run(name, *arguments, given=None):
        env = {"KUBECONFIG": str(folder / "config"), "HOME": str(folder), "PATH": os.defpath}
        return subprocess.run([program(name), *arguments], input=given, env=env, capture_output=True, text=True)

    with ExitStack() as stack, (folder / "log").open("w") as log:
        for name, text in options.items():
            process = subprocess.Popen([program(name), *text.split()], cwd=folder, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
        eventually(lambda: run("kubectl", "get", "--raw=/readyz").stdout == "ok", 120)
        assert run("kubectl", "create", "namespace", "chat").returncode == 0
        qweight = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        assert run("kubectl", "label", "namespace", "chat", *qweight).returncode == 0
        yield run


def apply(cluster, objects):
    items = {"apiVersion": "v1", "kind": "List", "items": [item for item in objects if item["kind"] not in CUSTOM]}
    strictly = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    return cluster("kubectl", "apply", *strictly, "--filename=-", given=json.dumps(items))


def first_pod(workload):
    """A StatefulSet's template is not fully validated until its controller makes a pod of it."""
    pod = copy.deepcopy(workload["spec"]["template"]) | {"apiVersion": "v1", "kind": "Pod"}
    pod["metadata"]["name"] = workload["metadata"]["name"] + "-0"
    for claim in workload["spec"].get("volumeClaimTemplates", ()):
        name = claim["metadata"]["name"]
        pod["spec"].setdefault("volumes", []).append({"name": name, "persistentVolumeClaim": {"claimName": name}})
    return pod


@pytest.mark.parametrize("profile", PROFILES)
def test_every_profile_is_accepted(cluster, profile):
    cluster("kubectl", "create", "serviceaccount", "default")
    objects = list(render(PROFILES[profile], "a" * 53 if profile == "everything" else "warmturn").values())
    pods = [first_pod(item) for item in objects if item["kind"] in ("StatefulSet", "Deployment")]
    result = apply(cluster, objects + pods)
    assert (result.returncode, result.stderr) == (0, "")
    assert all(pod["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"] for pod in pods)


def test_a_root_container_and_a_misspelt_field_are_rejected(cluster):
    for planted, cause in [
        ({"securityContext": {"runAsUser": 0}}, "runAsUser=0"),
        ({"readynessProbe": {}}, "unknown field"),
    ]:
        server = render({})["StatefulSet", "warmturn"]
        server["spec"]["template"]["spec"]["containers"][0] |= planted
        result = apply(cluster, [server])
        assert result.returncode != 0
        assert cause in result.stderr


def test_an_upgrade_keeps_the_secrets_that_the_install_made(cluster):
    def secrets(*options):
        result = cluster("helm", "upgrade", "--install", "kept", CHART, *options)
        assert result.returncode == 0, result.stderr
        assert "export WARMTURN_API_KEY=" in result.stdout
        return cluster(
            "kubectl", "get", "secret", "kept-warmturn-keys", "kept-warmturn-store", "-o=jsonpath={..data}"
        ).stdout

    assert "api-key" in (first := secrets())
    assert secrets("--set=replicaCount=3,image.tag=newer") == first


@pytest.mark.parametrize("store", ["bundled", "embedded"])
def test_an_upgrade_to_another_store_format_waits_until_the_older_servers_have_stopped(cluster, tmp_path, store):
    def upgrade(chart):
        return cluster("helm", "upgrade", "--install", store, chart, f"--set=store.type={store},replicaCount=1")

    assert upgrade(chart_of_release("7c00b82", tmp_path)).returncode == 0
    # The one replica that has an embedded store stops before the next starts.
    if store != "embedded":
        refused = upgrade(CHART)
        assert refused.returncode != 0
        assert f"to format {FORMAT_VERSION}" in refused.stderr
        assert f"delete statefulset {store}-warmturn" in refused.stderr
        assert cluster("kubectl", "delete", "statefulset", f"{store}-warmturn").returncode == 0
    for _ in range(2):
        assert (result := upgrade(CHART)).returncode == 0, result.stderr


def test_profiles_ask_for_their_resources_and_time_to_drain():
    def pod(values):
        return render(values)["StatefulSet", "warmturn"]["spec"]["template"]["spec"]

    assert pod(PROFILES["everything"])["containers"][0]["resources"] == {
        "limits": {"cpu": "2", "memory": "64Gi", "nvidia.com/gpu": 1}
    }
    (container,) = pod(PROFILES["cpu"])["containers"]
    assert (container["image"], list(container["resources"]["limits"])) == ("warmturn:0.1.0-cpu", ["cpu", "memory"])
    assert {"--kv-memory=1073741824", "--kv-disk=0"} <= set(container["args"])
    assert pod({"server": {"drainSeconds": 200}})["terminationGracePeriodSeconds"] == 5 + 200 + 30


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"store": {"type": "embedded"}}, "needs a shared store"),
        ({"store": {"type": "embedded"}, "replicaCount": 1, "autoscaling": {"enabled": True}}, "needs a shared store"),
        ({"store": {"type": "external"}}, "go together"),
        ({"store": {"url": "valkey://store"}}, "go together"),
        ({"store": {"type": "external", "url": "valkey://:secret@store"}}, "would show its password"),
        ({"store": {"type": "external", "url": "valkey://store?password=secret"}}, "would show its password"),
        ({"profile": "cpu", "server": {"precision": "fp16"}}, "does not run on cpu"),
        ({"tls": {"enabled": True}}, "go together"),
        ({"istio": {"enabled": True}}, "haproxy.enabled=false"),
        ({"sharedCache": {"url": "s3://a", "existingClaim": "b"}}, "give one of them"),
        ({"replicas": 3}, "replicas"),
        ({"profile": "tpu"}, "profile"),
        ({"server": {"kvMemory": "lots"}}, "kvMemory"),
    ],
)
def test_bad_values_are_refused_at_render_time(values, cause):
    result = helm_template(values)
    assert result.returncode != 0
    assert cause in result.stderr


def test_the_choices_of_model_reach_the_server():
    def arguments(values):
        return set(render(values)["StatefulSet", "warmturn"]["spec"]["template"]["spec"]["containers"][0]["args"])

    given = arguments({"revision": "1234567", "ggufFile": "a: b.gguf", "adapter": "owner/name"})
    assert given - arguments({}) == {"--revision=1234567", "--gguf-file=a: b.gguf", "--adapter=owner/name"}
    assert arguments({"draftModel": "owner/small"}) - arguments({}) == {"--draft-model=owner/small"}
    given = arguments({"models": {"embed": "owner/e"}, "adapters": {"a": "/models/a"}, "adapterDir": "/models/all"})
    assert given - arguments({}) == {"--model=embed=owner/e", "--adapter=a=/models/a", "--adapter-dir=/models/all"}
