"""The chart's own commands and HAProxy configuration, with two real replicas and the bundled store."""

import itertools
import json
import re
import signal
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import warmturn
from tests.deploy.chart import Pod, files_in, render
from tests.support.certificates import Authority
from tests.support.metrics import metric
from tests.support.models import letters_only
from tests.support.openai_api import LETTERS, connect
from tests.support.programs import eventually, free_port

pytestmark = pytest.mark.integration

REPLICA_HOSTS = ["127.0.0.10", "127.0.0.11"]
SERVICE_NAME = "warmturn.chat.svc"


@contextmanager
def cluster_dns():
    """Knows the A records of the replicas' pods."""

    def answer():
        with suppress(OSError):
            while (packet := udp.recvfrom(512))[0]:
                query, asker = packet
                question = query[12 : query.index(0, 12) + 5]
                pod = re.match(rb"\x0awarmturn-([01])\x0dwarmturn-pods\x04chat\x03svc\x07cluster\x05local\0", question)
                record = b""
                if pod and question[-4:-2] == b"\0\1":
                    record = struct.pack(">HHHIH", 0xC00C, 1, 1, 5, 4) + socket.inet_aton(REPLICA_HOSTS[int(pod[1])])
                header = query[:2] + struct.pack(">5H", 0x8180 if pod else 0x8183, 1, bool(record), 0, 0)
                udp.sendto(header + question + record, asker)

    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        threading.Thread(target=answer, daemon=True).start()
        yield udp.getsockname()[1]


def passes(probe, host):
    with grpc.insecure_channel(f"{host}:{probe['grpc']['port']}") as channel, suppress(grpc.RpcError):
        request = health_pb2.HealthCheckRequest(service=probe["grpc"].get("service", ""))
        return health_pb2_grpc.HealthStub(channel).Check(request, 2).status == health_pb2.HealthCheckResponse.SERVING
    return False


class Deployment:
    def __init__(self, stack, root, model, has_tls):
        self.ports, self.authority = {name: free_port() for name in ("grpc", "health", "metrics")}, Authority()
        self._has_tls, store_port = has_tls, free_port()
        self.http_port = free_port()

        def objects(host):
            tls = {"enabled": True, "existingSecret": "tls", "mutual": True} if has_tls else {}
            server = {"host": host, "ports": self.ports, "extraArgs": ["--lease=1s"]}
            http = {"enabled": True, "port": self.http_port}
            return render({"profile": "cpu", "model": "/models/tiny", "tls": tls, "server": server, "http": http})

        def start(workload, name, rewrites=None, **more):
            pod = Pod(workload, self.files, root / name, rewrites, **more)
            if "entrypoint" in more:
                (pod.root / "models/tiny").symlink_to(model)
            stack.callback(pod.start().kill)
            return pod

        common = objects("127.0.0.1")
        self.files = files_in(common) | {"tls": self.authority.files(SERVICE_NAME)}
        store_address = {"warmturn-store:6379": f"127.0.0.1:{store_port}"}
        self.replicas = [
            start(objects(host)["StatefulSet", "warmturn"], host, store_address, entrypoint=["warmturn-server"])
            for host in REPLICA_HOSTS
        ]
        start(common["StatefulSet", "warmturn-store"], "store", more=["--bind", "127.0.0.1", "--port", str(store_port)])
        resolver = {"parse-resolv-conf": f"nameserver test 127.0.0.1:{stack.enter_context(cluster_dns())}"}
        self.proxy = start(common["Deployment", "warmturn-proxy"], "proxy", resolver)
        for index in range(2):
            self.wait_until_in_rotation(index)

    def client(self, **options):
        tls = self._has_tls and self.authority.client(SERVICE_NAME)
        key = self.files["warmturn-keys"]["api-key"].decode()
        return warmturn.Client(f"127.0.0.1:{self.ports['grpc']}", **{"api_key": key, "tls": tls, **options})

    def openai(self, folder):
        context = self.authority.context(folder)
        context.check_hostname = False  # the certificate has the Service's name
        url, key = f"http{'s' * self._has_tls}://127.0.0.1:{self.http_port}/v1", self.files["warmturn-keys"]["api-key"]
        return connect(url, key.decode(), http_client=openai.DefaultHttpxClient(verify=context))

    def metric(self, index, name, **labels):
        return metric(f"{REPLICA_HOSTS[index]}:{self.ports['metrics']}", name, **labels)

    def wait_until_in_rotation(self, index):
        pod, host = self.replicas[index], REPLICA_HOSTS[index]

        def is_reached():
            assert pod.process.poll() is self.proxy.process.poll() is None, pod.log + self.proxy.log
            if not all(passes(pod.container[f"{kind}Probe"], host) for kind in ("startup", "readiness", "liveness")):
                return False
            with self.client(retry_seconds=0) as client, suppress(warmturn.WarmturnError):
                client.get_model()
            return self.metric(index, "calls_total", method="GetModel")

        eventually(is_reached, 60)


class Load:
    """Chats, through the proxy. Any turn that fails ends the test."""

    def __init__(self, deployment, pool):
        self._deployment, self._ending = deployment, threading.Event()
        self.replies = {f"session-{number}": [] for number in range(12)}
        self._talks = [pool.submit(self._talk, name) for name in self.replies]

    def _talk(self, name):
        with self._deployment.client() as client:
            session = client.create_session(session_id=name, system_prompt=name * 9, **letters_only(10, temperature=1))
            for turn in itertools.takewhile(lambda _: not self._ending.wait(0.1), itertools.count()):
                streamed = session.generate(str(turn))
                assert "".join(token.text for token in streamed) == streamed.text
                self.replies[name].append(streamed.result())
            return [message.text for message in session.messages()]

    def next_turns(self, count):
        starts = {name: len(replies) for name, replies in self.replies.items()}

        def have_come():
            for talk in self._talks:
                assert not talk.done(), talk.result()
            return all(len(self.replies[name]) >= start + count for name, start in starts.items())

        eventually(have_come, 120)
        return [self.replies[name][start : start + count] for name, start in starts.items()]

    def warm_share(self):
        usages = [[reply.finish.usage for reply in replies] for replies in self.next_turns(11)]
        pairs = [pair for own in usages for pair in itertools.pairwise(own)]
        return sum(later.cached_token_count >= earlier.prompt_token_count for earlier, later in pairs) / len(pairs)

    def end(self):
        self._ending.set()

    def assert_all_stored_once(self):
        self.end()
        for talk, replies in zip(self._talks, self.replies.values(), strict=True):
            assert talk.result() == [text for turn, reply in enumerate(replies) for text in (str(turn), reply.text)]


@pytest.mark.parametrize("has_tls", [pytest.param(False, marks=pytest.mark.full), True], ids=["plain", "mutual-tls"])
def test_chat_stays_warm_and_survives_restarts_and_kills(tiny_model, tmp_path, has_tls):
    with ExitStack() as stack:
        deployment = Deployment(stack, tmp_path, tiny_model, has_tls)
        load = Load(deployment, stack.enter_context(ThreadPoolExecutor(12)))
        stack.callback(load.end)
        print(f"\nWarm in steady state: {(share := load.warm_share()):.0%}")
        assert share >= 0.95
        assert all(deployment.metric(index, "replies_total") > 10 for index in range(2))
        assert_http_keeps_to_one_replica(deployment, deployment.openai(tmp_path / "client"))

        assert_one_channel_holds_many_calls(deployment)

        for index, pod in enumerate(deployment.replicas):
            pod.process.terminate()
            assert pod.process.wait(60) == 0
            load.next_turns(2)
            pod.start()
            deployment.wait_until_in_rotation(index)
            load.next_turns(2)
            assert deployment.metric(index, "replies_total", source="disk")  # its sessions came back to it
        deployment.replicas[0].process.send_signal(signal.SIGSTOP)  # like a dead node, it closes no socket
        load.next_turns(3)
        deployment.replicas[0].kill()
        load.next_turns(3)
        assert load.warm_share() >= 0.95
        load.assert_all_stored_once()

        with deployment.client(api_key=None) as stranger, pytest.raises(warmturn.UnauthenticatedError):
            stranger.get_model()
        for pod in deployment.replicas:
            assert not [entry for entry in map(json.loads, pod.log.splitlines()) if entry["level"] == "error"]
        if has_tls:
            assert_tls_is_enforced_and_rotated(deployment)
        assert_stops_gracefully(deployment.proxy)


def assert_stops_gracefully(proxy):
    """A failure lists the processes that are left, with the connections that hold them."""
    proxy.process.send_signal(signal.SIGUSR1)
    with suppress(subprocess.TimeoutExpired):
        proxy.process.wait(20)
    assert proxy.process.returncode == 0, f"{proxy.connections()}\n{proxy.log[-4000:]}"


def assert_one_channel_holds_many_calls(deployment):
    with deployment.client(timeout=30) as client, ExitStack() as calls:
        turn = calls.enter_context((session := client.create_session()).generate("Hi", **letters_only(10**5)))
        next(turn)
        for _ in range(150):  # each waits for the turn's commit
            calls.enter_context(session.watch(turn.request_id))
        assert session.cancel_turn()


def assert_http_keeps_to_one_replica(deployment, api):
    def counts(method, **labels):
        return [deployment.metric(index, "calls_total", method=method, **labels) for index in range(2)]

    def respond(text, previous=None, **more):
        response = api.responses.create(model="m", input=text, max_output_tokens=5, extra_body=LETTERS, **more)
        assert not previous or response.usage.input_tokens_details.cached_tokens >= previous.usage.input_tokens
        return response

    with deployment.client() as client:
        for number in range(16):
            first = respond(f"{number} starts a chain")
            second = respond("Long. " * 500, first, previous_response_id=first.id)
            branch = respond("Or else", first, previous_response_id=first.id)
            respond("On", branch, previous_response_id=branch.id, instructions="")
            assert api.responses.retrieve(second.id) == second
            conversation = api.conversations.create().id
            first = respond(f"{number} starts a conversation", conversation=conversation)
            second = respond("On", first, conversation={"id": conversation})
            assert client.session(conversation).generate("On", max_tokens=1).result().finish.cache_source == "device"
    assert min(counts("CreateResponse")) > 0
    with pytest.raises(openai.APITimeoutError):
        api.responses.create(model="m", input="Hi", extra_body=LETTERS, timeout=0.5)
    eventually(lambda: sum(counts("CreateResponse", code="CANCELLED")) == 1)


def assert_tls_is_enforced_and_rotated(deployment):
    def works(**options):
        with deployment.client(retry_seconds=0, **options) as client, suppress(warmturn.WarmturnError):
            return client.get_model()

    old = deployment.authority
    assert not works(tls=False)
    assert not works(tls=old.client(SERVICE_NAME, mutual=False))
    with deployment.client(retry_seconds=0) as client:
        turn = client.session("session-0").generate("Go on", max_tokens=10**5)
        next(turn)
        deployment.authority = Authority()
        for pod in (deployment.replicas[1], deployment.proxy):
            deployment.authority.write(pod.root / "tls", SERVICE_NAME)
        eventually(works)
        assert not works(tls=old.client(SERVICE_NAME))
        with deployment.client() as newer:
            assert newer.session("session-0").cancel_turn(turn.request_id)
        assert turn.result().finish.reason == "cancelled"


def test_a_single_replica_on_the_embedded_store(tiny_model, tmp_path):
    ports = {name: free_port() for name in ("grpc", "health", "metrics")}
    values = {"profile": "cpu", "model": "/models/tiny", "replicaCount": 1, "store": {"type": "embedded"}}
    objects = render(values | {"server": {"host": "127.0.0.1", "ports": ports}})
    pod = Pod(objects["StatefulSet", "warmturn"], files := files_in(objects), tmp_path, entrypoint=["warmturn-server"])
    (tmp_path / "models/tiny").symlink_to(tiny_model)
    try:
        pod.start()
        eventually(lambda: passes(pod.container["readinessProbe"], "127.0.0.1"), 60)
        with warmturn.Client(
            f"127.0.0.1:{ports['grpc']}", api_key=files["warmturn-keys"]["api-key"].decode()
        ) as client:
            assert client.create_session().generate("Hi", **letters_only(3)).result().text
        assert (tmp_path / "sessions/sessions.db").exists()
    finally:
        pod.kill()
