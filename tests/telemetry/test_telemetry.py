"""Metrics, the dashboard's queries, JSON logs and traces."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import promql_parser
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

import warmturn
from tests.support.metrics import metric, scrape
from tests.support.models import letters_only
from tests.support.programs import ROOT, eventually, free_port
from tests.support.server import Server, run_server_command
from warmturn.v1 import session_service_pb2 as pb
from warmturn.v1.session_service_pb2_grpc import SessionServiceStub

TRACE_ID, PARENT_ID = "12" * 16, "34" * 8


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [span for part in request.resource_spans for scope in part.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def observed(tiny_model, tmp_path_factory):
    """A server that has served a few calls and stopped: its samples, its log and its spans."""
    collector, receiver = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, receiver)
    endpoint, address = f"http://127.0.0.1:{receiver.add_insecure_port('127.0.0.1:0')}", f"127.0.0.1:{free_port()}"
    receiver.start()
    options = ["--metrics-listen", address, "--log-format", "json", "--otlp-endpoint", endpoint, "--precision", "fp32"]
    with Server(tiny_model, tmp_path_factory.mktemp("data"), *options) as server:
        session = server.client.create_session(session_id="s", **letters_only(5))
        for _ in range(2):
            session.generate("my secret", request_id="turn-1").result()
        with grpc.insecure_channel(server.address) as channel:
            metadata = [("x-request-id", "from-proxy"), ("traceparent", f"00-{TRACE_ID}-{PARENT_ID}-01")]
            stream = SessionServiceStub(channel).Generate(
                pb.GenerateRequest(session_id="s", prompt="x"), metadata=metadata
            )
            list(stream)
            assert ("x-request-id", "from-proxy") in stream.trailing_metadata()
        with pytest.raises(warmturn.InvalidFieldError, match="secret"):
            server.client.session("my\nsecret").info()
        assert metric(address, "kv_used_bytes", tier="device") == 4 * 16 * 512
        samples = scrape(address)
    receiver.stop(0)
    return samples, server.log, collector.spans


def test_metrics_count_what_happened(observed):
    values = {(sample.name.removeprefix("warmturn_"), *sample.labels.values()): sample.value for sample in observed[0]}
    expected = {
        ("calls_total", "OK", "Generate"): 3,
        ("errors_total", "INVALID_FIELD"): 1,
        ("replies_total", "new", "tiny", "none"): 1,
        ("replies_total", "none", "tiny", "device"): 1,
        ("tokens_total", "generated", "tiny", "default"): 10,
        ("time_to_first_token_seconds_count", "tiny"): 2,
        ("time_per_token_seconds_count", "tiny"): 2,
        ("batch_size_sum", "tiny"): 10,
        ("batch_size_bucket", "1.0", "tiny"): 10,
        ("step_seconds_bucket", "+Inf", "tiny"): 10,
        ("kv_budget_bytes", "tiny", "disk"): 8 << 30,
        ("kv_evictions_total", "tiny", "device"): 0,
        ("preemptions_total", "tiny"): 0,
        ("store_up",): 1,
    }
    assert {key: values.get(key) for key in expected} == expected


def test_a_caller_that_hangs_up_on_the_finish_has_not_cancelled(tiny_model, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    with Server(tiny_model, tmp_path, "--metrics-listen", address) as server:
        server.client.create_session(session_id="s", **letters_only(1))
        with grpc.insecure_channel(server.address) as channel:
            # All but the first are replays.
            request = pb.GenerateRequest(session_id="s", prompt="x", request_id="turn")
            for _ in range(200):
                stream = SessionServiceStub(channel).Generate(request)
                next(response for response in stream if response.HasField("finish"))
                stream.cancel()
        eventually(lambda: metric(address, "calls_total", method="Generate") == 200)
        assert metric(address, "calls_total", method="Generate", code="OK") == 200


def test_the_dashboard_and_the_manual_name_real_metrics_and_labels(observed):
    dashboard = json.loads((ROOT / "deploy/helm/warmturn/files/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(queries) > 15
    for query in queries:
        nodes = []
        promql_parser.walk(promql_parser.parse(query.replace("$__rate_interval", "1m")), nodes.append)
        grouped = {
            label
            for node in nodes
            if isinstance(node, promql_parser.AggregateExpr) and node.modifier
            for label in node.modifier.labels
        }
        selectors = [getattr(node, "vector_selector", node) for node in nodes]
        selectors = [node for node in selectors if isinstance(node, promql_parser.VectorSelector)]
        assert selectors
        for selector in selectors:
            equal = {m.name: m.value for m in selector.matchers.matchers if m.op == promql_parser.MatchOp.Equal}
            used = grouped | {matcher.name for matcher in selector.matchers.matchers}
            found = [s for s in observed[0] if s.name == selector.name and equal.items() <= s.labels.items()]
            assert found, query
            assert used <= {"job", "instance", *found[0].labels}, query
    manual = (ROOT / "docs/operations.md").read_text()
    names = {s.name.removeprefix("warmturn_") for s in observed[0] if s.name.startswith("warmturn_")}
    assert not {
        name
        for name in names
        if not name.endswith(("_bucket", "_count")) and f"`{name.removesuffix('_sum')}`" not in manual
    }


def test_every_line_of_the_log_is_json_and_calls_have_ids(observed):
    calls = [entry for entry in map(json.loads, observed[1].splitlines()) if "code" in entry]
    assert [entry["request_id"] for entry in calls[1:4]] == ["turn-1", "turn-1", "from-proxy"]
    assert calls[3].items() >= {"method": "Generate", "session_id": "s", "code": "OK", "cache_source": "device"}.items()
    assert (calls[4]["reason"], len(calls[4]["request_id"])) == ("INVALID_FIELD", 16)
    assert "secret" not in str(observed)
    failed = run_server_command("serve", "--log-format", "json", "--listen", "nowhere")
    assert (failed.returncode, json.loads(failed.stderr)["level"]) == (1, "error")


def test_a_call_joins_its_callers_trace(observed):
    *phases, call = [span for span in observed[2] if span.trace_id.hex() == TRACE_ID]
    assert (call.name, call.parent_span_id.hex()) == ("warmturn.v1.SessionService/Generate", PARENT_ID)
    assert [(span.name, span.parent_span_id) for span in phases] == [
        (name, call.span_id) for name in ("queue", "prefill", "decode")
    ]
    assert (
        call.start_time_unix_nano
        < phases[0].start_time_unix_nano
        < phases[2].end_time_unix_nano
        < call.end_time_unix_nano
    )
