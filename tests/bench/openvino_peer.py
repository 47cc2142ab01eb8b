"""Runs OpenVINO GenAI's continuous batching on a GGUF file, with a line of JSON for each request and answer.

python -m tests.bench.openvino_peer MODEL.gguf THREADS
"""

import json
import queue
import sys
import threading
import time

import numpy as np
import openvino
import openvino_genai as genai


def read_requests(inbox):
    for line in sys.stdin:
        inbox.put((time.perf_counter(), json.loads(line)))
    inbox.put(None)


if __name__ == "__main__":
    scheduling = genai.SchedulerConfig()
    scheduling.enable_prefix_caching, scheduling.cache_size = True, 1  # GB
    pipeline = genai.ContinuousBatchingPipeline(
        sys.argv[1], scheduling, "CPU", {"INFERENCE_NUM_THREADS": int(sys.argv[2])}
    )
    inbox, running = queue.SimpleQueue(), {}
    threading.Thread(target=read_requests, args=[inbox], daemon=True).start()
    while True:
        while not (running and inbox.empty()):
            start, request = inbox.get() or sys.exit()
            settings = genai.GenerationConfig(max_new_tokens=request["num_tokens"], ignore_eos=True)
            prompt = openvino.Tensor(np.array([request["token_ids"]], np.int64))
            running[request["id"]] = pipeline.add_request(request["id"], prompt, settings), start, [], []
        pipeline.step()
        for number, (handle, start, times, token_ids) in list(running.items()):
            while handle.can_read():
                for output in handle.read().values():
                    token_ids += output.generated_ids
                    times += [time.perf_counter() - start] * len(output.generated_ids)
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                del running[number]
                print("\n" + json.dumps([number, times[0], times[-1], token_ids]), flush=True)
