"""Exports by onnxruntime-genai and Optimum run as they are."""

import json
import shutil

import numpy as np
import onnx
import pytest

from tests.support.exports import export, open_export
from tests.support.logits import (
    assert_matches_in_every_order,
    assert_reads_like_transformers,
    logits_after_chunks,
    reference_logits,
    runner_for,
)
from tests.support.models import letters_only
from tests.support.server import run_server_command
from warmturn_server.errors import StartupError
from warmturn_server.models.onnx_import import choose_file
from warmturn_server.runtime.batch import ScheduledTokens, SequenceCache
from warmturn_server.startup.device_check import compare_logits

pytestmark = pytest.mark.integration

full = pytest.mark.full


@pytest.mark.parametrize(
    ("exporter", "family", "onnx_file"),
    [
        ("genai", "llama", None),
        ("optimum", "llama", None),
        ("optimum-legacy", "gpt2", None),
        ("optimum-legacy", "gpt2", "decoder_with_past_model.onnx"),
        *(pytest.param("genai", family, None, marks=full) for family in ("qwen2", "qwen3")),
        *(pytest.param("optimum", family, None, marks=full) for family in ("gpt2", "qwen2", "qwen3")),
    ],
)
def test_fp32_matches_transformers(exports, families, data_dir, exporter, family, onnx_file):
    model = open_export(exports(exporter, family), data_dir, onnx_file)
    assert model.export.appends_in_place == (exporter == "genai")
    runner, tokens = runner_for(model, "dense"), list(range(40, 70))
    assert_matches_in_every_order(runner, families[family])
    cache, rows = SequenceCache(blocks=[0, 1]), []
    for chunk, num_rows in ((tokens[:12], 9), (tokens[12:], 18)):  # as Score asks for them
        rows += runner.run([ScheduledTokens(cache, chunk, num_rows)])
        cache.token_ids += chunk
    np.testing.assert_allclose(np.concatenate(rows), reference_logits(families[family], tokens)[3:], atol=1e-4)


@full
def test_an_export_with_hidden_states_and_only_the_last_logits(families, serve, tmp_path):
    for number, (option, embeds) in enumerate([("include_hidden_states=true", True), ("prune_lm_head=true", False)]):
        folder = export("genai", families["llama"], tmp_path / str(number), "fp32", "cpu", option)
        client = serve("--prefill-chunk", 16, model=folder).client
        assert_reads_like_transformers(client, families["llama"], list(range(40, 90)), embeds=embeds)


@pytest.mark.parametrize(
    ("exporter", "precision", "device", "kv_type", "limit"),
    [
        ("genai", "fp16", "cuda", "fp16", 0.02),
        pytest.param("optimum", "fp16", "cpu", "fp16", 0.02, marks=full),
        pytest.param("genai", "int4", "cpu", "fp32", 0.6, marks=full),
    ],
)
def test_types_are_read_from_the_graph(exports, families, data_dir, exporter, precision, device, kv_type, limit):
    model = open_export(exports(exporter, "llama", precision, device), data_dir)
    assert (model.target.precision, model.export.kv_type) == (precision, kv_type)
    tokens = list(range(40, 90))
    actual = logits_after_chunks(runner_for(model, "dense"), tokens, [30, 19, 1])
    assert compare_logits(None, reference_logits(families["llama"], tokens)[[29, 48, 49]], actual).logit_error < limit


@pytest.mark.parametrize("exporter", ["genai", pytest.param("optimum", marks=full)])
def test_a_server_answers_as_it_does_from_the_checkpoint(exports, families, serve, exporter):
    def converse(server):
        session = server.client.create_session(system_prompt="Be brief.", **letters_only(20))
        return [session.generate(question).result() for question in ("Hi", "Why?")]

    server = serve(model=exports(exporter))
    model = server.client.get_model()
    assert (model.kv_layout, model.precision, model.context_length) == ("dense", "fp32", 131072)
    assert "using --kv-cache dense" in server.log
    actual, expected = converse(server), converse(serve("--precision", "fp32", model=families["llama"]))
    assert [reply.ids for reply in actual] == [reply.ids for reply in expected]
    assert actual[1].finish.usage.cached_token_count >= actual[0].finish.usage.prompt_token_count


@full
@pytest.mark.parametrize(("exporter", "precision"), [("genai", "int4"), ("optimum", "fp32")])
def test_the_real_model(real_model, serve, tmp_path, exporter, precision):
    client = serve(model=export(exporter, real_model, tmp_path / "export", precision)).client
    reply = client.create_session().generate("What is the capital of France?", temperature=0).result()
    assert "Paris" in reply.text
    assert (reply.finish.reason, client.get_model().precision) == ("end_of_turn", precision)


def test_a_failed_step_can_be_repeated(exports, families, data_dir):
    runner, tokens = runner_for(open_export(exports("optimum"), data_dir), "dense"), list(range(20))
    cache = SequenceCache(blocks=[0, 1])
    runner.run([ScheduledTokens(cache, tokens[:10], num_rows=0)])
    cache.token_ids += tokens[:10]
    with pytest.raises(Exception, match="out of data bounds"):  # after the sound feed has run
        runner.run([ScheduledTokens(cache, [7, 7, 7], 1), ScheduledTokens(SequenceCache(blocks=[2]), [10**6], 1)])
    actual = runner.run([ScheduledTokens(cache, tokens[10:], num_rows=1)])[0][0]
    np.testing.assert_allclose(actual, reference_logits(families["llama"], tokens)[-1], atol=1e-4)


def test_an_input_for_the_count_of_logits_is_fed(exports, families, tmp_path):
    folder = shutil.copytree(exports("optimum"), tmp_path / "model")
    model = onnx.load(folder / "model.onnx")
    next(node for node in model.graph.node if "logits" in node.output).output[0] = "all_logits"
    model.graph.input.append(onnx.helper.make_tensor_value_info("num_logits_to_keep", onnx.TensorProto.INT64, []))
    nodes = """<ir_version: 8, opset_import: ["": 18]> tail () => () {
        flat = Constant<value_ints = [1]>()
        end = Constant<value_ints = [1000000]>()
        count = Reshape(num_logits_to_keep, flat)
        start = Neg(count)
        logits = Slice(all_logits, start, end, flat)
    }"""
    model.graph.node.extend(onnx.parser.parse_model(nodes).graph.node)
    onnx.save(model, folder / "model.onnx")
    assert_matches_in_every_order(runner_for(open_export(folder, tmp_path), "dense"), families["llama"])


FILES = ["config.json", "onnx/model.onnx", "onnx/model_q4.onnx", "onnx/model_q4.onnx_data", "old/model_q4.onnx"]


@pytest.mark.parametrize(
    ("files", "wanted", "chosen"),
    [
        (FILES, None, "onnx/model.onnx"),
        (FILES[:4], "model_q4.onnx", "onnx/model_q4.onnx"),
        (FILES[:4], "model_q4", "onnx/model_q4.onnx"),
        (FILES, "./old/model_q4.onnx", "old/model_q4.onnx"),
        (FILES[2:4], None, "onnx/model_q4.onnx"),
        (["a[1].onnx", "b/a[1].onnx", "a1.onnx"], "a[1].onnx", "a[1].onnx"),
    ],
)
def test_choosing_a_file(files, wanted, chosen):
    assert choose_file("m", files, wanted) == chosen


@pytest.mark.parametrize(
    ("files", "wanted", "cause"),
    [
        (FILES[2:], None, "choose one with --onnx-file: old/model_q4.onnx, onnx/model_q4.onnx"),
        (FILES, "model_q4.onnx", "matches several"),
        (FILES, "*.onnx", "is not in m, which has: old/model_q4.onnx"),
        (FILES, ".", "is not in m"),
        (FILES[:1], "model.onnx", "no ONNX file"),
    ],
)
def test_an_unclear_choice_lists_the_files(files, wanted, cause):
    with pytest.raises(StartupError, match=cause):
        choose_file("m", files, wanted)


def edit_graph(change):
    def edit(folder):
        model = onnx.load(folder / "model.onnx", load_external_data=False)
        change(model.graph)
        onnx.save(model, folder / "model.onnx")

    return edit


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-999])


def set_location(graph):
    next(t for t in graph.initializer if t.external_data).external_data[0].value = "../model.onnx.data"


def drop_context_length(folder):
    config = json.loads((folder / "genai_config.json").read_text())
    del config["model"]["context_length"]
    (folder / "genai_config.json").write_text(json.dumps(config))


FAULTS = {
    "model.onnx is cut short": cut("model.onnx"),
    "model.onnx.data is cut short": cut("model.onnx.data"),
    "model.onnx.data is missing": lambda folder: (folder / "model.onnx.data").unlink(),
    "Git LFS pointer": lambda folder: (folder / "model.onnx").write_text("version https://git-lfs.github.com/spec/v1"),
    "holds no graph": lambda folder: (folder / "model.onnx").write_text(""),
    "outside its folder": edit_graph(set_location),
    "gives the context length": drop_context_length,
    "needs the input 'inputs_embeds'": edit_graph(lambda graph: setattr(graph.input[0], "name", "inputs_embeds")),
    "has no output present.1.value": edit_graph(lambda graph: graph.output.pop()),
    "fixed length 64": edit_graph(lambda graph: setattr(graph.input[0].type.tensor_type.shape.dim[1], "dim_value", 64)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_export(exports, tmp_path, cause):
    folder = shutil.copytree(exports("genai"), tmp_path / "model")
    FAULTS[cause](folder)
    with pytest.raises(StartupError, match=cause):
        open_export(folder, tmp_path)


def test_paths_as_a_shell_completes_them(exports, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(exports("optimum"), tmp_path / "model")
    (folder / "onnx").mkdir()
    graph = (folder / "model.onnx").rename(folder / "onnx/chosen.onnx")
    for typed in ("model/onnx/chosen.onnx", str(graph)):
        assert open_export("model", tmp_path, typed).export.path.resolve() == graph
    with pytest.raises(StartupError, match=f"use --model {folder}$"):
        open_export("model/onnx", tmp_path)


def test_an_export_without_a_cache(exports, tmp_path):
    with pytest.raises(StartupError, match="no past_key_values inputs"):
        open_export(exports("optimum-legacy", "gpt2"), tmp_path, "decoder_model.onnx")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            ["serve", "--listen", "127.0.0.1:0", "--kv-cache", "paged"],
            "--kv-cache paged cannot be used: an ONNX export",
        ),
        (["serve", "--listen", "127.0.0.1:0", "--kv-dtype", "fp16"], "--kv-dtype fp16 does not go with"),
        (["check", "--precision", "int8"], "--precision int8 cannot be used: llama was built for fp32"),
        (["compile", "--output", "unused"], "is in ONNX already"),
    ],
)
def test_options_that_cannot_apply_are_refused(exports, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    result = run_server_command(*options, "--model", exports("genai"), "--data-dir", tmp_path)
    assert result.returncode == 1
    assert cause in result.stderr
