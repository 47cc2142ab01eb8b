"""What a draft head's step costs beside its model's, on random weights. They say nothing of its acceptance rate."""

import re

from tests.bench.families import QWEN_3_5_08B, write_random_model
from tests.support.draft_heads import mtp_shapes, write_eagle
from tests.support.server import Server
from warmturn_server.models import hub

EAGLE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 32}
EAGLE |= {"draft_vocab_size": 32_000, "eagle_aux_hidden_state_layer_ids": [2, 12, 21]}


def measure(_, scratch, options):
    """Prints the times that a server takes as it starts. There is no limit to meet."""
    qwen = write_random_model(scratch / "qwen-mtp", QWEN_3_5_08B, more_shapes=mtp_shapes)
    smollm = hub.locate("HuggingFaceTB/SmolLM2-1.7B-Instruct").folder
    pairs = {
        "Qwen3.5-0.8B's MTP layer": (qwen, ()),
        "EAGLE-3 for SmolLM2-1.7B": (smollm, ("--draft-model", write_eagle(scratch / "eagle", **EAGLE))),
    }
    print("\n| Head | Its step, ms | The model's | Share |\n|---|---|---|---|")
    for name, (model, more) in pairs.items():
        with Server(model, scratch, "--threads", options.threads, *more, env={"WARMTURN_SPECULATE": ""}) as server:
            own, served = map(float, re.search(r"step takes (\S+) ms, .* model's ([\d.]+)", server.log).groups())
        print(f"| {name} | {own} | {served} | {own / served:.0%} |", flush=True)
    return True
