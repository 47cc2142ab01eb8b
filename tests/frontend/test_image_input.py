"""Images as every API and client sends them, the files that phones and browsers save, and their limits."""

import asyncio
import base64
import io
import resource
import struct
import subprocess
import sys
import zlib
from datetime import datetime
from pathlib import Path

import anthropic
import numpy as np
import openai
import PIL.Image
import PIL.ImageOps
import psutil
import pytest

import warmturn
from tests.support.models import REAL_TEMPLATES, letters_only
from tests.support.openai_api import LETTERS, connect
from tests.support.server import HTTP, Server
from tests.support.vision import file_of, picture, png, write_seeing
from warmturn import Message
from warmturn_server.generation import image_files
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.models.image_format import ImageFamily, ImageFormat
from warmturn_server.models.sources import ModelChoice, open_source
from warmturn_server.text import messages as text

CAT = png(1)
BASE64 = base64.b64encode(CAT).decode()
URL = f"data:image/png;base64,{BASE64}"
AS_IT_IS = ImageFormat(ImageFamily.QWEN3_5, 1, 1, 0, (), (), most_pixels=1 << 20)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory, data_dir):
    with Server(write_seeing(tmp_path_factory.mktemp("seeing") / "model", "qwen3_5"), data_dir, *HTTP) as server:
        yield server


def ask(server, *parts):
    return server.client.chat([Message("user", parts=parts)], **letters_only(1)).result().finish.usage


def test_every_dialect_gives_the_same_prompt(seeing):
    api, (_, first) = connect(seeing.base_url), (ask(seeing, "See", CAT, "now") for _ in range(2))
    length, cached = first.prompt_token_count, first.cached_token_count
    assert cached > 9 * 6
    wrapped = base64.encodebytes(CAT).decode()
    chat = [
        {"type": "text", "text": "See"},
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "text", "text": "now"},
    ]
    usage = api.chat.completions.create(model="m", messages=[{"role": "user", "content": chat}], max_tokens=1).usage
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (length, cached)
    assert len(seeing.client.tokenize_chat([{"role": "user", "content": chat}])) == length
    parts = [
        {"type": "input_text", "text": "See"},
        {"type": "input_image", "image_url": URL, "detail": "auto"},
        {"type": "input_text", "text": "now"},
    ]
    response = api.responses.create(model="m", input=[{"role": "user", "content": parts}], max_output_tokens=1)
    assert (response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens) == (length, cached)
    assert api.responses.input_items.list(response.id).to_dict()["data"][0]["content"] == parts
    following = api.responses.create(model="m", input="And?", previous_response_id=response.id, max_output_tokens=1)
    assert following.usage.input_tokens_details.cached_tokens >= length
    blocks = [
        chat[0],
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": wrapped}},
        chat[2],
    ]
    claude = anthropic.Anthropic(base_url=seeing.base_url.removesuffix("/v1"), api_key="unused")
    usage = claude.messages.create(model="m", max_tokens=1, messages=[{"role": "user", "content": blocks}]).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (length - cached, cached)


def test_a_tools_result_may_be_a_screenshot(serve, tmp_path):
    template = (REAL_TEMPLATES / "qwen3_5_nothink.jinja").read_text()
    server = serve(*HTTP, model=write_seeing(tmp_path / "model", "qwen3_5", template=template))
    api, call = connect(server.base_url), {"type": "function_call", "call_id": "c", "name": "shoot", "arguments": "{}"}

    def respond(output):
        items = [
            {"role": "user", "content": "Look"},
            call,
            {"type": "function_call_output", "call_id": "c", "output": output},
        ]
        return api.responses.create(model="m", input=items, max_output_tokens=1, extra_body=LETTERS)

    with_image = respond(output := [{"type": "input_image", "image_url": URL, "detail": "auto"}])
    assert with_image.usage.input_tokens - respond("").usage.input_tokens == 9 * 6 + 2
    assert api.responses.input_items.list(with_image.id).to_dict()["data"][0]["output"] == output
    result = {
        "type": "tool_result",
        "tool_use_id": "c",
        "content": [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}],
    }
    turns = [
        ("user", "Look"),
        ("assistant", [{"type": "tool_use", "id": "c", "name": "shoot", "input": {}}]),
        ("user", [result]),
    ]
    claude = anthropic.Anthropic(base_url=server.base_url.removesuffix("/v1"), api_key="unused")
    count = claude.messages.count_tokens(model="m", messages=[{"role": role, "content": own} for role, own in turns])
    assert count.input_tokens == with_image.usage.input_tokens


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("idefics3", "smolvlm"),
        ("idefics3", "idefics3"),
        ("idefics3", "qwen2_5"),
        ("gemma3", "gemma3"),
        ("qwen3_5", "qwen3_6"),
    ],
)
def test_real_templates_show_every_image_and_no_text_becomes_one(tmp_path, family, name):
    folder = write_seeing(tmp_path / "model", family, template=(REAL_TEMPLATES / f"{name}.jinja").read_text())
    model = ChatModel(folder, open_source(ModelChoice(str(folder)), tmp_path).shape)
    question = text.Message(text.Role.USER, "").with_parts([text.Image(data=CAT), "Spelled: " + model.images.marker])
    plain = (
        text.Message(text.Role.SYSTEM, "Be brief."),
        text.Message(text.Role.USER, "First?"),
        text.Message(text.Role.ASSISTANT, "Yes."),
    )
    messages = asyncio.run(image_files.inspected((*plain, question)))
    ids = model.prompt_ids(text.Conversation(messages, datetime.now()))
    spans = model.images.spans(ids, messages[-1].images)
    assert ids.count(ids[spans[0].start]) == sum(span.length for span in spans) >= 49
    assert all(
        own in model.tokenizer.decode(ids) for own in ("Be brief.", "First?", "Yes.", "Spelled: " + model.images.marker)
    )


def shown(data):
    (message,) = asyncio.run(
        image_files.inspected((text.Message(text.Role.USER, "", images=(text.Image(data=data),)),))
    )
    (pixels,) = image_files.tiles_of(data, AS_IT_IS)
    assert pixels.shape == (message.images[0].height, message.images[0].width, 3)
    return pixels.astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_an_image(kind, orientation):
    (exif := PIL.Image.Exif())[0x0112] = orientation
    data = file_of(picture(), kind, exif=exif)
    np.testing.assert_array_equal(shown(data), PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))))


def test_other_kinds_of_pixels():
    colours = picture()
    grey, clear = colours.convert("L"), colours.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 10, 60))
    on_white, as_grey = np.array(colours), np.asarray(grey.convert("RGB"))
    on_white[:, :10] = 255
    frames = {"save_all": True, "append_images": [picture(5)]}
    for number, (data, expected, tolerance) in enumerate(
        [
            (file_of(clear), on_white, 0),
            (file_of(clear, "WEBP", lossless=True), on_white, 0),
            (file_of(clear, "GIF"), on_white, 10),
            (file_of(colours, "GIF", **frames), colours, 10),
            (file_of(colours, "MPO", quality=100, subsampling=0, **frames), colours, 2),
            (file_of(grey), as_grey, 0),
            (file_of(grey.convert("LA")), as_grey, 0),
            (file_of(PIL.Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), as_grey, 0),
            (file_of(colours.convert("CMYK"), "JPEG", quality=100), colours, 2),
            (
                file_of(colours, "JPEG", quality=100, subsampling=0, progressive=True, exif=b"Exif\0\0damaged"),
                colours,
                2,
            ),
        ]
    ):
        assert np.abs(shown(data) - np.asarray(expected)).mean() <= tolerance, number


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + CAT[24:29]
    return CAT[:12] + header + struct.pack(">I", zlib.crc32(header)) + CAT[33:]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is not a PNG, JPEG, WebP or GIF"),
        (file_of(picture(), "BMP"), "is not a PNG, JPEG, WebP or GIF"),
        (CAT[:-2000], "cut short or damaged"),
        (file_of(picture(), "JPEG")[:-300], "cut short or damaged"),
        (file_of(picture(), "WEBP")[:-100], "damaged"),
        (CAT[:3000] + bytes(50) + CAT[3050:], "cut short or damaged"),
        (png(0, (402, 2)), "up to 200 times the other"),
        (CAT + bytes(20 << 20), "bytes, and the server's limit is 20971520"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_bad_image_is_refused_by_its_place_and_nothing_is_stored(seeing, data, problem):
    session = seeing.client.create_session()
    with pytest.raises(warmturn.InvalidFieldError, match=rf"messages\[0\].parts\[1\].image .*{problem}"):
        session.generate("What?", images=[CAT, data]).result()
    assert session.info().message_count == 0


def test_a_billion_pixels_are_refused_under_a_cap_on_memory(serve, tmp_path):
    server = serve(model=write_seeing(tmp_path / "model", "idefics3"))
    ask(server, CAT)
    process = psutil.Process(server.process.pid)
    process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + (400 << 20),) * 2)
    gif = bytearray(file_of(picture(), "GIF"))
    gif[6:10] = struct.pack("<HH", 32_000, 32_000)
    for data in (claiming(32_000, 32_000), claiming(8193, 8192), bytes(gif)):
        with pytest.raises(warmturn.InvalidFieldError, match="more than 67108864 pixels"):
            ask(server, data)


def test_a_phones_photograph_fits_by_default_and_its_room_is_only_for_images(seeing):
    noise = np.random.default_rng(0).integers(0, 256, (3024, 4032, 3), np.uint8)
    photo = file_of(PIL.Image.fromarray(noise), "JPEG", quality=92)
    assert len(photo) > 10 << 20
    content = [
        {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"}}
    ]
    usage = (
        connect(seeing.base_url)
        .chat.completions.create(model="m", messages=[{"role": "user", "content": content}], max_tokens=1)
        .usage
    )
    assert ask(seeing, photo).cached_token_count > usage.prompt_tokens - 20 > 40
    with pytest.raises(warmturn.InvalidFieldError, match="over 4194304 bytes beside its images"):
        ask(seeing, CAT, "x" * (5 << 20))
    with pytest.raises(warmturn.InvalidFieldError, match="501 images"):
        ask(seeing, *[png(0, (2, 2))] * 501)


@pytest.mark.parametrize(
    ("role", "url", "more", "problem"),
    [
        ("user", "https://example.com/cat.png", {}, "send the image's bytes"),
        ("user", "file:///etc/passwd", {}, "send the image's bytes"),
        ("user", "cat.png", {}, "send the image's bytes"),
        ("user", URL[:100] + "é", {}, "is not valid base64"),
        ("user", URL[:1002], {}, r"messages\[0\].content\[0\].image_url is an image that is cut short"),
        ("system", URL, {}, "only a user's message or a tool's result"),
        ("user", URL, {"truncate_prompt_tokens": 5}, "cannot be combined"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals_over_http(seeing, role, url, more, problem):
    messages = [{"role": role, "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    with pytest.raises(openai.BadRequestError, match=problem):
        connect(seeing.base_url).chat.completions.create(model="m", messages=messages, extra_body=more)


def test_the_chat_and_python_take_paths(seeing, tmp_path):
    (path := tmp_path / "my cat.png").write_bytes(CAT)
    (tmp_path / "notes.txt").write_text("No picture")
    lines = f"/image {tmp_path}/missing.png\n/image {tmp_path}/notes.txt\nLost\n/image '{path}'\nWhat?\n"
    options = ["chat", "--address", seeing.address, "--session", "cat", "--max-tokens", "2"]
    output = subprocess.run(
        [Path(sys.executable).with_name("warmturn"), *options], input=lines, capture_output=True, text=True
    )
    assert ("Cannot read" in output.stdout, "is not a PNG" in output.stdout, output.returncode) == (True, True, 0), (
        output
    )
    (session := seeing.client.session("cat")).generate("Again", images=[str(path)], max_tokens=1).result()
    assert [message.parts for message in session.messages()][::2] == [(CAT, "What?"), (CAT, "Again")]
