"""CUDA numbers. These need a real GPU."""

import pytest

from tests.support.logits import assert_reads_like_transformers
from tests.support.models import FAMILIES
from tests.support.server import run_server_command
from warmturn_server.runtime.devices import NoGpuError, find_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.integration]


@pytest.fixture(scope="module", autouse=True)
def gpu():
    try:
        return find_gpu()
    except NoGpuError as error:
        pytest.skip(f"no GPU: {error}")


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "int4"])
def test_logits_match_the_cpu_in_both_layouts(gpu, real_model, data_dir, precision):
    if precision == "bf16" and not gpu.has_bf16:
        pytest.skip("this GPU has no bf16")
    options = ["--device", "cuda", "--precision", precision, "--model", real_model, "--data-dir", data_dir]
    result = run_server_command("check", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "paged: ok" in result.stdout
    assert "dense: ok" in result.stdout
    assert "paged with CUDA graphs: ok" in result.stdout


@pytest.mark.parametrize("precision", ["fp16", "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_architecture_matches_the_cpu(families, data_dir, family, precision):
    options = ["--device", "cuda", "--precision", precision, "--model", families[family], "--data-dir", data_dir]
    result = run_server_command("check", *options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("exporter", "precision", "device"), [("genai", "fp16", "cuda"), ("optimum", "fp32", "cpu")])
def test_exports_match_the_cpu(exports, data_dir, exporter, precision, device):
    folder = exports(exporter, "llama", precision, device)
    result = run_server_command("check", "--device", "cuda", "--model", folder, "--data-dir", data_dir)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("layout", "more"), [("paged", []), ("paged", ["--cuda-graphs"]), ("dense", [])])
def test_sessions_answer_like_the_cpu_and_stay_warm(serve, real_model, layout, more):
    def converse(*options):
        client = serve("--kv-cache", layout, "--kv-memory", "256MiB", *options, model=real_model).client
        session = client.create_session(
            system_prompt="Answer in one short sentence. " * 50, temperature=0, max_tokens=6
        )
        return [session.generate(f"What is the capital of {land}?").result() for land in ("France", "Italy", "Spain")]

    actual = converse("--device", "cuda", "--precision", "fp16", *more)
    assert [reply.ids for reply in actual] == [reply.ids for reply in converse("--precision", "fp32")]
    assert actual[2].finish.usage.cached_token_count >= actual[1].finish.usage.prompt_token_count


@pytest.mark.parametrize("layout", ["paged", "dense"])
def test_score_and_embed_are_near_transformers(serve, tiny_model, layout):
    client = serve("--kv-cache", layout, "--device", "cuda", "--precision", "fp16").client
    assert_reads_like_transformers(client, tiny_model, list(range(256)) * 2, atol=0.05)
