"""Runs onnxruntime-genai, with a line of JSON for each request and answer.

python -m tests.bench.genai_peer MODEL_DIR THREADS
"""

import json
import sys
import time

import numpy as np
import onnxruntime_genai as genai

if __name__ == "__main__":
    config = genai.Config(sys.argv[1])
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": int(sys.argv[2])}}}}))
    model = genai.Model(config)
    for request in map(json.loads, sys.stdin):
        length, start, times = len(request["token_ids"]) + request["num_tokens"], time.perf_counter(), []
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(max_length=length, min_length=length, do_sample=False)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(request["token_ids"])
        if "logits_file" in request:
            np.save(request["logits_file"], generator.get_output("logits")[0])
        while not generator.is_done():
            generator.generate_next_token()
            times.append(time.perf_counter() - start)
        print(json.dumps([times[0], times[-1], len(times)]), flush=True)
