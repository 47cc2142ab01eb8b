"""Models that see give transformers' pixels and log-probabilities, from safetensors and from GGUF."""

import json
import re
import shutil

import numpy as np
import PIL.Image
import pytest
from safetensors.numpy import load_file, save_file

from tests.fake_cuda.build import with_cudnn
from tests.support import llama_cpp
from tests.support.logits import reference_model
from tests.support.server import Server
from tests.support.vision import (
    SEEING,
    copy_smolvlm,
    file_of,
    picture,
    png,
    reference_logprobs,
    reference_processor,
    write_seeing,
)
from warmturn import InvalidFieldError, Message
from warmturn_server.generation.image_files import tiles_of
from warmturn_server.models.compiled_model import Device, FloatType, Layout, Precision, Target
from warmturn_server.models.sources import ModelChoice, open_source
from warmturn_server.runtime.vision import VisionRunner

CPU = Target(Device.CPU, Precision.FP32)
pytestmark = pytest.mark.integration

FILES = png(1), png(2, (40, 130))
QUESTION = Message("user", parts=["Compare ", FILES[0], " with", FILES[1], ", please."])
FP32 = "--precision", "fp32"
# Where Google's files, which llama.cpp's converter expects, differ from what transformers saves.
PUBLISHED_NAMES = {
    "gemma3": {r"^model\.vision_tower": "vision_tower.vision_model", r"^model\.multi": "multi"},
    "gemma4_unified": {r"multimodal_embedder\.": "", r"embed_vision\.(?=patch|pos)": "vision_embedder."},
}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeing")
    return {family: write_seeing(root / family, family) for family in SEEING}


def logprob_error(client, folder, family):
    reply = client.chat([QUESTION], max_tokens=3, ignore_eos=True, temperature=0, top_logprobs=10).result()
    prompt = list(client.tokenize_chat([QUESTION]))
    assert reply.finish.usage.prompt_token_count == len(prompt)
    rows = [reference_logprobs(folder, family, [*prompt, *reply.ids[:count]], FILES) for count in range(3)]
    return max(abs(row[top.id] - top.logprob) for row, own in zip(rows, reply.logprobs, strict=True) for top in own.top)


@pytest.mark.parametrize("family", SEEING)
def test_images_that_straddle_chunks_and_blocks(serve, seeing, family):
    client = serve(*FP32, "--prefill-chunk", 23, model=seeing[family]).client
    assert client.get_model().takes_images
    assert logprob_error(client, seeing[family], family) < 1e-3
    assert logprob_error(client, seeing[family], family) < 1e-3  # from the cache


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_the_dense_layout(serve, seeing, family):
    assert (
        logprob_error(serve(*FP32, "--kv-cache", "dense", model=seeing[family]).client, seeing[family], family) < 1e-3
    )


def test_attention_that_is_only_causal_refuses_a_model_that_needs_more(serve, seeing):
    with pytest.raises(InvalidFieldError, match="cannot see: only our own attention"):
        serve("--kv-cache", "dense", model=seeing["gemma3"]).client.chat([QUESTION]).result()


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("gemma3", "own"),
        ("qwen3_5", "own"),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [("qwen3_5", "runtime"), ("gemma4 with experts", "own"), ("idefics3", "own")]
        ),
    ],
)
def test_on_the_gpus_path(interpreter, seeing, tmp_path, family, kernels):
    precision, limit = ("bf16", 0.24) if "gemma" in family else ("fp16", 0.03)  # bf16 has three bits fewer
    options = "--device", "cuda", "--precision", precision, "--skip-device-check", "--cuda-graphs", "--kernels", kernels
    options += "--max-batch", 2, "--prefill-chunk", 100, "--kv-memory", "16MiB"
    with Server(seeing[family], tmp_path, *options, env=interpreter) as server:
        assert logprob_error(server.client, seeing[family], family) < limit


@pytest.mark.parametrize("precision", ["bf16", pytest.param("int8", marks=pytest.mark.full)])
@pytest.mark.parametrize("family", ["idefics3", "gemma3", "gemma4", "gemma4_unified", "qwen3_5"])
def test_cuda_has_every_operator(stand_in, seeing, tmp_path, family, precision):
    """The stand-in computes nothing. A start loads both graphs without the CPU's help, and runs the largest tile."""
    options = "--device", "cuda", "--precision", precision, "--skip-device-check", "--kv-memory", "16MiB"
    options += (
        "--max-batch",
        2,
        "--prefill-chunk",
        100,
        "--kernels",
        "own" if family in ("gemma3", "gemma4_unified", "qwen3_5") else "runtime",
    )
    with Server(seeing[family], tmp_path, *options, env=with_cudnn(stand_in, tmp_path)) as server:
        assert server.client.get_model().takes_images
        assert server.client.create_session(messages=[QUESTION]).info().message_count == 1


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma3", "gemma4"])
def test_tiles_have_transformers_pixels_at_any_size(seeing, tmp_path, family):
    images, processor = (
        open_source(ModelChoice(str(seeing[family])), tmp_path).shape.images,
        reference_processor(seeing[family], family),
    )
    sizes = [
        (1, 1),
        (1, 150),
        (199, 1),
        (32, 32),
        (64, 33),
        *np.random.default_rng(0).integers(3, 400, (40, 2)).tolist(),
    ]
    for size in sizes:
        original = picture(0, tuple(size))
        expected = np.asarray(processor([original], input_data_format="channels_first")["pixel_values"]).ravel()
        expected = expected.reshape(-1, 2, 16)[:, 0].ravel() if family == "qwen3_5" else expected  # it has two frames
        tiles = np.stack(tiles_of(file_of(original), images)) * np.array(images.scales) + images.offsets
        assert len(tiles) == images.tiling(*size).num_tiles
        # Each family has its own order, and Gemma 4 pads. The log-probabilities depend on the order.
        np.testing.assert_allclose(
            np.sort(tiles.ravel()), np.sort(expected[: tiles.size]), atol=1e-5, err_msg=str(size)
        )
        assert not expected[tiles.size :].any()


def test_gguf_with_its_projector(serve, seeing, tmp_path):
    jobs = []
    for family, source in seeing.items():
        reference_model(source).save_pretrained(folder := shutil.copytree(source, tmp_path / family))
        tensors = load_file(folder / "model.safetensors")
        for pattern, published in PUBLISHED_NAMES.get(family, {}).items():
            tensors = {re.sub(pattern, published, name): tensor for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        config["text_config"] |= {"mtp_num_hidden_layers": 1} if family == "qwen3_5" else {}
        (folder / "config.json").write_text(json.dumps(config))
        (out := tmp_path / "gguf" / family).mkdir(parents=True)
        jobs += [(folder, out / "Tiny-F32.gguf", "--outtype", "f32")]
        jobs += [(folder, out / "mmproj-Tiny-F32.gguf", "--outtype", "f32", "--mmproj")]
    llama_cpp.convert(*jobs)
    for family, source in seeing.items():
        ours, stated = (open_source(ModelChoice(str(path)), tmp_path) for path in (tmp_path / "gguf" / family, source))
        assert ours.shape.images.whole_image_layers == stated.shape.images.whole_image_layers, family
        towers = [VisionRunner(own.prepare(CPU, tmp_path), Layout.PAGED, FloatType.FP32, 1) for own in (ours, stated)]
        tile = tiles_of(FILES[0], stated.shape.images)[0]
        np.testing.assert_allclose(*(tower.run(tile) for tower in towers), atol=2e-3, err_msg=family)  # some are fp16
    client = serve(*FP32, model=tmp_path / "gguf/idefics3/Tiny-F32.gguf").client
    assert logprob_error(client, seeing["idefics3"], "idefics3") < 1e-3


@pytest.mark.full
def test_smolvlm_gives_transformers_replies(serve, tmp_path):
    import transformers

    folder = copy_smolvlm(tmp_path / "model")
    processor, model = transformers.AutoProcessor.from_pretrained(folder), reference_model(folder)
    server, history = serve(*FP32, "--kv-memory", "256MiB", "--no-prefix-sharing", model=folder), []
    session, options = server.client.create_session(), {"max_tokens": 12, "temperature": 0}
    red = PIL.Image.new("RGB", (600, 240), "white")
    red.paste("red", (200, 40, 360, 200))
    for number, (text, pictures) in enumerate(
        [("What is this?", [red]), ("Its colour?", []), ("And this?", [picture(3, (200, 500))])]
    ):
        reply = session.generate(text, images=list(map(file_of, pictures)), **options).result()
        parts = [*({"type": "image", "image": own} for own in pictures), {"type": "text", "text": text}]
        history.append({"role": "user", "content": parts})
        inputs = processor.apply_chat_template(
            history, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        length = inputs["input_ids"].shape[1]
        assert list(reply.ids) == model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, length:].tolist()
        assert reply.finish.usage.prompt_token_count == length
        assert (reply.finish.usage.cached_token_count > 190) == (number > 0)
        history.append({"role": "assistant", "content": [{"type": "text", "text": reply.text}]})
    cold = server.client.chat(list(session.messages())[:-1], **options).result()
    assert (cold.ids, cold.finish.usage.cached_token_count) == (reply.ids, 0)
