"""SmolVLM's first token after a new image, beside transformers and llama-server; from disk; and a stream beside."""

import base64
import io
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise

import PIL.Image

from tests.bench import contenders
from tests.bench.speed import OURS, race
from tests.support import llama_cpp
from tests.support.logits import reference_model
from tests.support.server import Server
from tests.support.vision import copy_smolvlm, file_of, picture
from warmturn import Message

TARGETS, WARM_TARGET = {"transformers": 1.5, "llama-server": 1}, 10
QUESTION, ONE_TOKEN = "What is this?", {"max_tokens": 1, "temperature": 0}


def photo(seed):
    return file_of(picture(seed, (1024, 768)), "JPEG")


def timed(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def with_transformers(folder, threads):
    import torch
    import transformers

    torch.set_num_threads(threads)
    processor, model = transformers.AutoProcessor.from_pretrained(folder), reference_model(folder)

    def ask(file):
        parts = [{"type": "image", "image": PIL.Image.open(io.BytesIO(file))}, {"type": "text", "text": QUESTION}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
        model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return inputs["input_ids"].shape[1]

    return ask


def with_llama_server(stack, folder, threads):
    weights, projector = folder.with_name("smolvlm.gguf"), folder.with_name("mmproj.gguf")
    llama_cpp.convert((folder, weights, "--outtype", "q8_0"), (folder, projector, "--outtype", "q8_0", "--mmproj"))
    server = contenders.llama_server(weights, threads, "auto", 1, "--mmproj", projector, is_native=True)
    peer = stack.enter_context(server)

    def ask(file):
        url = f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
        *_, last = peer.post("/v1/chat/completions", messages=[{"role": "user", "content": parts}], max_tokens=1)
        return last["timings"]["prompt_n"] + last["timings"]["cache_n"]

    return ask


def stream_beside(client, work):
    """Returns a stream's rate and longest gap while `work` runs."""
    with client.complete("Once", max_tokens=4000, ignore_eos=True) as turn, ThreadPoolExecutor(1) as pool:
        times, working = [], None
        for _ in turn:
            times.append(time.perf_counter())
            if (working := working or pool.submit(work)).done():
                break
    return (len(times) - 1) / (times[-1] - times[0]), max(later - earlier for earlier, later in pairwise(times))


def measure(checkpoint, scratch, options):
    """Prints a table, and returns whether the targets are met."""
    folder = copy_smolvlm(scratch / "smolvlm")  # five tiles for all contenders
    lasting = "--threads", options.threads, "--store", f"sqlite:{scratch / 'photos.db'}", "--kv-dir", scratch / "photos"

    def new_image(ask, number):
        file = photo(number)
        return dict(zip(("seconds", "tokens"), timed(lambda: ask(file)), strict=True))

    def ours(file):
        reply = server.client.chat([Message("user", parts=[file, QUESTION])], **ONE_TOKEN).result()
        return reply.finish.usage.prompt_token_count

    with ExitStack() as stack:
        server = stack.enter_context(Server(folder, scratch, *lasting))
        field = {OURS: ours, "transformers": with_transformers(folder, options.threads)}
        field["llama-server"] = with_llama_server(stack, folder, options.threads)
        samples, cold, warm = race(new_image, field, options.rounds, drops_slow=False), [], []
        alone, _ = stream_beside(server.client, lambda: time.sleep(2))
        beside, gap = stream_beside(server.client, lambda: ours(photo(100)))
        for number in range(options.rounds):
            session = server.client.create_session(session_id=f"photo-{number}")
            cold.append(timed(session.generate(QUESTION, images=[photo(200 + number)], **ONE_TOKEN).result)[0])
    with Server(folder, scratch, *lasting) as server:
        for number in range(options.rounds):
            seconds, reply = timed(server.client.session(f"photo-{number}").generate("Why?", **ONE_TOKEN).result)
            if reply.finish.cache_source != "disk":
                raise RuntimeError(f"the cache was to come from the disk: {reply.finish}")
            warm.append(seconds)
    rows = samples["seconds"] | {"warmturn, a follow-up from disk": warm}
    medians = {name: statistics.median(values) for name, values in rows.items()}
    print("\n| First token | Seconds | Prompt tokens | Over warmturn's |\n|---|---|---|---|")
    for name, values in rows.items():
        seconds, tokens = f"{medians[name]:.2f} ({min(values):.2f}-{max(values):.2f})", samples["tokens"][name] or [""]
        print(f"| {name} | {seconds} | {tokens[0]} | {medians[name] / medians[OURS]:.2f} |")
    sooner = statistics.median(cold) / statistics.median(warm)
    print(f"\nThe follow-up is {sooner:.0f} times sooner than its session's first turn.")
    print(f"Beside a new image, a stream keeps {beside / alone:.0%} of its rate. Its longest gap is {gap * 1e3:.0f} ms")
    return sooner >= WARM_TARGET and all(medians[name] >= least * medians[OURS] for name, least in TARGETS.items())
