"""A real checkpoint that recites given replies, since no random model would write a tool call by itself."""

import json
from itertools import pairwise

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from tests.support.models import IM_END, random_weights, write_model_for_template

_WIDTH = 128
_FIRST_PIECE = 288


def write_scripted_model(folder, template_name, scripts):
    """`scripts` maps a name to a reply's pieces, each one token. Returns the `token_bias` that picks each script.

    The layers add nothing, so the last token alone decides the next. Where a piece occurs twice, a grammar or a
    bias has to choose what follows it, or else the piece with the lower id does.
    """
    write_model_for_template(folder, template_name, hidden_size=_WIDTH, vocab_size=512)
    definition = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    controls = {token["content"]: token["id"] for token in definition["added_tokens"]}
    vocabulary |= controls
    vocabulary |= {f"unused{i}": i for i in range(len(vocabulary), _FIRST_PIECE)}
    spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str

    def token_id(piece):
        return controls.get(piece) or vocabulary.setdefault(spell(piece)[0][0], len(vocabulary))

    chains = {name: [*map(token_id, pieces), IM_END] for name, pieces in scripts.items()}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    config = json.loads((folder / "config.json").read_text())
    weights = {name: np.zeros_like(tensor) for name, tensor in random_weights(config).items()}
    weights["model.norm.weight"][:] = _WIDTH**-0.5
    # Any token outside the scripts, such as a prompt's last, has state 0, and that leads to every script's start.
    states = {token: state for state, token in enumerate({i for chain in chains.values() for i in chain}, 1)}
    weights["model.embed_tokens.weight"][range(512), [states.get(token, 0) for token in range(512)]] = 1
    for chain in chains.values():
        for token, following in pairwise([None, *chain]):
            weights["lm_head.weight"][following, states.get(token, 0)] = 20
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return {name: {**dict.fromkeys(chain, 2), IM_END: 1} for name, chain in chains.items()}
