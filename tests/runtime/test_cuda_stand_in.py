"""The real onnxruntime-gpu wheel over a stand-in CUDA runtime. This proves placement and copies, not numbers."""

import itertools
import json
import os
import subprocess
import sys

import onnx
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema
from safetensors.numpy import load_file

from tests.support.cheap_drafts import COMMAND
from tests.support.logits import compile_model, graph_as_loaded
from tests.support.metrics import metric
from tests.support.models import write_small_model
from tests.support.programs import free_port
from tests.support.server import Server, run_server_command
from warmturn_server.runtime.devices import usable_memory

pytestmark = pytest.mark.integration

KV_BYTES_PER_TOKEN = 2 * 30 * 3 * 64 * 2
LOGIT_BYTES = 49152 * 4
TINY_LOGIT_BYTES = 288 * 4
# The stand-in cannot make the TMA descriptors that experts need from compute capability 9.0 on.
WITH_EXPERTS = {"FAKE_CUDA_SM": "89"}
ON_THE_GPU = ["--device", "cuda", "--skip-device-check", "--kv-memory", "8MiB"]


def probe(env, data_dir, precision, layout, *models):
    command = [sys.executable, "-m", "tests.fake_cuda.probe", data_dir, precision, layout, *models]
    result = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def assert_graphs_and_sampling_work(report, logit_bytes):
    """The model is one graph launch, and only the sampler's few kernels are launched beside it."""
    assert report["eager decode"]["to_host"] == report["captured decode"]["to_host"] == 3 * 4
    assert report["captured logits"]["to_host"] == 4 * logit_bytes
    assert [report["captured logits"][name] for name in ("graph_launches", "launches", "allocations")] == [1, 0, 0]
    assert [report["captured decode"][name] for name in ("graph_launches", "allocations")] == [1, 0]
    sampler_launches = report["eager decode"]["launches"] - report["eager logits"]["launches"]
    assert report["captured decode"]["launches"] <= sampler_launches < 15
    for step in ("captured prefill", "eager decode"):
        assert (report[step]["graph_launches"], report[step]["launches"] > sampler_launches) == (0, True)


@pytest.fixture(scope="module")
def with_real_delta_nets(families, tmp_path_factory):
    """For heads as small as the tiny models', CUDA's gated delta net takes another path, which copies its input."""
    root = tmp_path_factory.mktemp("delta")
    return families | {name: write_small_model(root / name, name) for name in ("qwen3_5", "qwen3_5_moe")}


SHORT_FORM = [("bf16", "paged"), ("int4", "paged"), ("fp16", "dense")]


@pytest.mark.parametrize(
    ("precision", "layout"),
    [
        pytest.param(*case, marks=() if case in SHORT_FORM else pytest.mark.full)
        for case in itertools.product(["fp16", "bf16", "int8", "int4"], ["paged", "dense"])
    ],
)
def test_every_architecture_stays_on_the_device(stand_in, with_real_delta_nets, data_dir, layout, precision):
    families = with_real_delta_nets
    reports = probe(stand_in | WITH_EXPERTS, data_dir, precision, layout, *families.values())
    for family, report in zip(families, reports, strict=True):
        assert list(report["placement"]) == ["CUDAExecutionProvider"], family
        assert ("MatMulNBits" in report["placement"]["CUDAExecutionProvider"]) == precision.startswith("int")
        decode = report["decode"]  # of two sequences
        assert decode["to_host"] == 2 * TINY_LOGIT_BYTES, family
        assert decode["to_device"] < 400, family
        weights = load_file(families[family] / "model.safetensors")
        bias_bytes = sum(2 * tensor.size for name, tensor in weights.items() if name.endswith(".bias"))
        assert decode["on_device"] <= 2 * bias_bytes, family  # Gemm starts a single row from a copy of its bias
        assert decode["peak"] == 0, family
        assert decode["synchronizations"] <= 4, family
        if layout == "paged":
            assert_graphs_and_sampling_work(report, TINY_LOGIT_BYTES)
        assert report["restore"]["to_device"] == report["save"]["to_host"] == report["snapshot_bytes"], family
        assert (report["snapshot_is_exact"], report["snapshot_holds_no_more"]) == (True, True), family


def test_experts_are_refused_by_name_on_an_old_gpu(stand_in, families, tmp_path):
    options = "serve", "--listen", "127.0.0.1:0", "--model", families["gpt_oss"], "--data-dir", tmp_path
    result = run_server_command(*options, env=stand_in | {"FAKE_CUDA_SM": "75"})
    assert "gpt_oss is a mixture of experts, which needs a GPU of compute capability 8.0" in result.stderr
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_states_and_windows_get_a_share_of_the_free_memory(stand_in, serve, tmp_path, family):
    options = "--skip-device-check", "--cuda-graphs", "--precision", "int4", "--kv-memory", "1%", "--prefill-chunk", 64
    server = serve(*options, model=write_small_model(tmp_path / "model", family), env=stand_in | WITH_EXPERTS)
    assert server.client.get_model().kv_capacity_tokens > 4096
    assert server.client.create_session(system_prompt="Be brief. " * 60).fork().info().system_prompt


def test_an_export_keeps_its_caches_on_the_device(stand_in, exports, data_dir, serve):
    folder = exports("genai", "llama", "fp16", "cuda")
    (report,) = probe(stand_in, data_dir, "fp16", "dense", folder)
    assert report["placement"]["CUDAExecutionProvider"].count("GroupQueryAttention") == 2
    assert report["decode"]["on_device"] == 0
    for step in ("decode", "growth"):  # the last row of logits, in fp16, even after a long chunk
        assert TINY_LOGIT_BYTES <= report[step]["to_host"] < TINY_LOGIT_BYTES + 100
    server = serve("--skip-device-check", "--kv-memory", "8MiB", model=folder, env=stand_in)
    assert server.client.get_model().device == "cuda"
    assert "leaves these of the export's operators to the CPU: Cast, Gather" in server.log


@pytest.mark.full
def test_an_export_that_concatenates_does_so_on_the_device(stand_in, exports, data_dir):
    (report,) = probe(stand_in, data_dir, "fp32", "dense", exports("optimum"))
    assert "MatMul" not in report["placement"]["CPUExecutionProvider"]
    assert (report["decode"]["to_host"], report["decode"]["peak"]) == (2 * TINY_LOGIT_BYTES, 0)


@pytest.mark.full
def test_an_export_that_only_cuda_can_run_is_served_with_a_warning(stand_in, exports, serve, tmp_path):
    folder = exports("genai", "llama", "bf16", "cuda")
    server = serve("--kv-memory", "8MiB", model=folder, env=stand_in)
    assert "serving without a comparison: this export does not run on the CPU" in server.log
    assert server.client.get_model().precision == "bf16"
    result = run_server_command(
        "serve", "--listen", "127.0.0.1:0", "--device", "cpu", "--model", folder, "--data-dir", tmp_path
    )
    assert result.returncode == 1
    assert "this bf16 export was built for a GPU" in result.stderr


@pytest.mark.full
def test_an_export_for_the_cpu_stays_there(stand_in, exports, serve):
    assert "--device auto chose cpu: llama was built for it" in serve(model=exports("genai"), env=stand_in).log


def test_a_folder_compiled_without_a_card_is_checked_on_one(stand_in, tiny_model, tmp_path):
    options = ["--device", "cuda", "--precision", "int4", "--model", tiny_model, "--output", tmp_path / "out"]
    assert run_server_command("compile", *options, "--data-dir", tmp_path).returncode == 0
    serve = ["serve", "--listen", "127.0.0.1:0", "--model", tmp_path / "out", "--data-dir", tmp_path]
    assert "Stand-in GPU does not compute this model correctly" in run_server_command(*serve, env=stand_in).stderr
    assert "built for cuda, which cannot be used" in run_server_command(*serve, env={"CUDA_VISIBLE_DEVICES": ""}).stderr


@pytest.mark.parametrize("layout", ["paged", "dense"])
@pytest.mark.parametrize(("precision", "capability"), [("bf16", "90"), ("fp16", "90"), ("fp16", "75")])
def test_everything_stays_on_the_device(stand_in, real_model, data_dir, layout, precision, capability):
    (report,) = probe({**stand_in, "FAKE_CUDA_SM": capability}, data_dir, precision, layout, real_model)

    assert list(report["placement"]) == ["CUDAExecutionProvider"]
    attention = "PagedAttention" if layout == "paged" else "GroupQueryAttention"
    assert report["placement"]["CUDAExecutionProvider"].count(attention) == 30

    decode = report["decode"]  # of two sequences
    assert decode["to_host"] == 2 * LOGIT_BYTES
    assert decode["to_device"] < 200
    assert (decode["on_device"], decode["peak"]) == (0, 0)
    assert decode["launches"] > 30
    assert decode["synchronizations"] <= 4  # not one per layer

    assert report["growth"]["to_host"] < 2 * LOGIT_BYTES + 1000
    if layout == "dense":  # a cache of 302 tokens moved, and caches of 1,024 and 64 went back to the driver
        assert report["growth"]["on_device"] == 302 * KV_BYTES_PER_TOKEN
        assert report["release"]["live"] == pytest.approx(-(1024 + 64) * KV_BYTES_PER_TOKEN, rel=0.01)
    else:  # the weights, a pool that was not rounded up, and the logits, table and chunk of the sampler
        assert_graphs_and_sampling_work(report, LOGIT_BYTES)
        assert report["growth"]["on_device"] == 0
        assert report["load"]["live"] == pytest.approx(269e6 + (100 << 20) + (88 + 3 * 89 + 64) * LOGIT_BYTES, rel=0.03)
    assert report["allocation"]["live"] == pytest.approx(3 * 3000 * 64 * 2, rel=0.01)
    assert (report["fresh_is_zero"], report["copy_is_exact"], report["rest_is_zero"]) == (True, True, True)


@pytest.mark.parametrize("layout", ["paged", "dense"])
def test_auto_serves_on_the_card(stand_in, serve, layout):
    server = serve("--skip-device-check", "--kv-memory", "8MiB", "--kv-cache", layout, env=stand_in)
    assert "--device auto chose cuda: found Stand-in GPU" in server.log
    assert "--skip-device-check: serving without" in server.log
    model = server.client.get_model()
    assert (model.device, model.precision, model.kv_layout) == ("cuda", "fp16", layout)
    # Only a prefill, since the logits that a reply would need mean nothing here.
    assert server.client.create_session(system_prompt="Be brief. " * 60).info().system_prompt


@pytest.mark.parametrize(("capability", "precision"), [("90", "bf16"), ("75", "fp16")])
def test_bf16_needs_both_checkpoint_and_card(stand_in, serve, real_model, capability, precision):
    env = {**stand_in, "FAKE_CUDA_SM": capability}
    server = serve("--skip-device-check", "--kv-memory", "64MiB", model=real_model, env=env)
    assert server.client.get_model().precision == precision


def test_check_reports_a_card_that_computes_nothing(stand_in, tiny_model, tmp_path):
    result = run_server_command(
        "check", "--device", "cuda", "--model", tiny_model, "--data-dir", tmp_path, env=stand_in
    )
    assert result.returncode == 1
    assert "paged: MISMATCH" in result.stdout
    assert "dense: MISMATCH" in result.stdout
    assert "paged with CUDA graphs: MISMATCH" in result.stdout
    assert "paged with CUDA graphs, our attention: MISMATCH" in result.stdout


@pytest.mark.parametrize(
    ("options", "env", "cause"),
    [
        ([], {}, "Stand-in GPU does not compute this model correctly"),
        (
            ["--device", "cuda"],
            {"FAKE_CUDA_NO_DEVICE": "1"},
            "CUDA finds no usable GPU (CUDA error 100: CUDA_ERROR_NO_DEVICE)",
        ),
        (["--device", "cuda"], {"FAKE_CUDA_SM": "61"}, "compute capability 6.1"),
        (["--device", "cuda"], {"FAKE_CUDA_SM": "100"}, "Stand-in GPU, and probably has no code for its compute"),
        (["--cuda-graphs", "--device", "cpu"], {}, "--cuda-graphs needs a GPU"),
        (["--cuda-graphs", "--kv-cache", "dense"], {}, "--cuda-graphs needs --kv-cache paged"),
        (["--precision", "bf16"], {"FAKE_CUDA_SM": "75"}, "has no bf16"),
        (["--precision", "fp8"], {"FAKE_CUDA_SM": "86"}, "has no fp8, which needs compute capability 8.9"),
        (["--kv-dtype", "fp8", "--kernels", "runtime"], {}, "--kv-dtype fp8 needs our attention kernel"),
        (["--kernels", "own", "--kv-cache", "dense"], {}, "--kernels own cannot be used: they need --kv-cache paged"),
        (["--kernels", "own", "--device", "cpu"], {}, "--kernels needs a GPU"),
        (["--device", "cuda", "--precision", "fp32"], {}, "--precision fp32 does not run on cuda"),
        (["--skip-device-check", "--kv-memory", "64GiB"], {}, "cannot allocate --kv-memory"),
    ],
)
def test_the_server_stops_with_the_cause(stand_in, tiny_model, tmp_path, options, env, cause):
    arguments = ["serve", "--listen", "127.0.0.1:0", "--model", tiny_model, "--data-dir", tmp_path, *options]
    result = run_server_command(*arguments, env=stand_in | env)
    assert result.returncode == 1
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "checks").exists()
    assert "FAKE_CUDA_SM" not in env or "Compiling" not in result.stderr


def test_auto_says_why_it_took_the_cpu(stand_in, serve):
    server = serve(env={**stand_in, "FAKE_CUDA_NO_DEVICE": "1"})
    assert "--device auto chose cpu: CUDA finds no usable GPU" in server.log
    assert server.client.create_session().generate("Hi", max_tokens=3, ignore_eos=True).result().ids


def test_kv_memory_takes_a_share_of_the_gpu_and_the_limits_follow(stand_in, serve, real_model):
    address, env = f"127.0.0.1:{free_port()}", stand_in | {"FAKE_CUDA_GIB": "16"}
    server = serve("--skip-device-check", "--kv-memory", "25%", "--metrics-listen", address, model=real_model, env=env)
    device, host = (metric(address, "kv_budget_bytes", tier=tier) for tier in ("device", "host"))
    assert 3.7 < device / 2**30 < 3.95  # a quarter of what the weights and a step leave
    assert host == min(4 << 30, usable_memory() // 4)
    assert "up to 128 requests at once" in server.log


def test_an_fp8_cache_holds_twice_the_tokens_less_its_scales(stand_in, serve, real_model):
    options = "--skip-device-check", "--kv-memory", "256MiB"
    usual, in_fp8 = (
        serve(*options, *more, model=real_model, env=stand_in).client.get_model()
        for more in ((), ("--kv-dtype", "fp8"))
    )
    assert (usual.kv_dtype, in_fp8.kv_dtype) == ("bf16", "fp8")
    assert (
        in_fp8.kv_capacity_tokens == (256 << 20) // (256 * 2 * 30 * 3 * (64 + 2)) * 256 > 1.9 * usual.kv_capacity_tokens
    )


def test_a_draft_model_runs_on_the_gpu_within_its_kv_budget(stand_in, tiny_model, data_dir):
    address, env = f"127.0.0.1:{free_port()}", stand_in | {"FAKE_CUDA_GIB": "16"}
    options = "--skip-device-check", "--cuda-graphs", "--kv-memory", "2%", "--metrics-listen", address
    with Server(tiny_model, data_dir, *options, "--draft-model", tiny_model, env=env, command=COMMAND) as server:
        assert 0.15 < metric(address, "kv_budget_bytes", tier="device") / 2**30 < 0.16  # the two are of one size
        assert len(server.client.complete("Hi", max_tokens=30, ignore_eos=True).result().ids) == 30
        assert metric(address, "draft_tokens_total") > 20
    assert "the draft model failed" not in server.log


def paged_graph(folder, data_dir, precision):
    return graph_as_loaded(compile_model(folder, data_dir, precision, "cuda"))[0].graph


def attention_inputs(graph):
    """Returns the first attention node, and its inputs by their names in the operator's schema."""
    node = next(node for node in graph.node if node.op_type == "PagedAttention")
    schema = next(schema for schema in get_all_operator_schema() if schema.name == "PagedAttention")
    return node, {formal.name: actual for formal, actual in zip(schema.inputs, node.input, strict=False) if actual}


def test_head_norms_move_into_the_attention_at_load(families, data_dir):
    graph = paged_graph(families["qwen3"], data_dir, "fp16")
    node, wired = attention_inputs(graph)
    assert wired["query"].startswith("linear")
    assert [wired[f"{x}_norm_weight"] for x in "qk"] == [f"model.layers.0.self_attn.{x}_norm.weight" for x in "qk"]
    epsilon = json.loads((families["qwen3"] / "config.json").read_text())["rms_norm_eps"]
    assert onnx.helper.get_node_attr_value(node, "qk_norm_epsilon") == pytest.approx(epsilon)
    assert "Concat" not in {node.op_type for node in graph.node}


def test_a_quantized_matmul_with_a_bias_is_fused_too(stand_in, data_dir, tmp_path):
    model, trace = write_small_model(tmp_path / "qwen2", "qwen2"), tmp_path / "trace"
    graph = paged_graph(model, data_dir, "int8")
    biases = {tensor.name for tensor in graph.initializer if tensor.name.endswith(".bias")}
    assert biases
    assert biases <= {node.input[1] for node in graph.node if node.op_type == "Add"}
    env = stand_in | {"FAKE_CUDA_SM": "89", "FAKE_CUDA_TRACE": str(trace)}
    with Server(model, data_dir, *ON_THE_GPU, "--precision", "int8", env=env):
        kernels = trace.read_text().lower()  # of the warm-up's step
    assert "fpaintb" in kernels
    assert "dequantize" not in kernels


def test_the_paged_cuda_node_is_wired_as_its_schema_says(families, data_dir):
    node, wired = attention_inputs(paged_graph(families["mistral"], data_dir, "fp16"))
    assert wired.pop("query").startswith("linear")
    assert wired == {
        "key_cache": "past_key_values.0.key",
        "value_cache": "past_key_values.0.value",
        "cos_cache": "rotary.cos",
        "sin_cache": "rotary.sin",
        **{name: name for name in ("cumulative_sequence_length", "past_seqlens", "block_table", "attention_metadata")},
    }
    assert {attribute.name: attribute.i for attribute in node.attribute} == {
        "do_rotary": 1,
        "num_heads": 4,
        "kv_num_heads": 2,
        "local_window_size": 21,
    }
