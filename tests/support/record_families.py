"""Records what transformers gives for each of FAMILIES, so that `make test` needs no torch.

After a change to FAMILIES, run `python -m tests.support.record_families`.
"""

import json
import tempfile
from pathlib import Path

from tests.support.logits import reference_logits
from tests.support.models import FAMILIES, RECORDED_FAMILIES, tensors_of, write_text_files, write_weights
from tests.support.vision import RECORDED, write_settings

PROMPT = list(b"A prompt that is longer than every family's sliding window, and than a block.")
NUM_LOGITS = 24  # of the last token


def record(folder, family):
    write_text_files(folder, FAMILIES[family])
    write_weights(folder, FAMILIES[family], tensors := tensors_of(folder))
    logits = reference_logits(folder, PROMPT)[-1, :NUM_LOGITS].tolist()
    return {"logits": [round(logit, 5) for logit in logits], "tensors": tensors}


def record_seeing(folder, family):
    write_settings(folder, family)
    return {"tensors": tensors_of(folder)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        lines = [f'"{family}": {json.dumps(record(Path(root, family), family))}' for family in FAMILIES]
        lines += [f'"seeing {own}": {json.dumps(record_seeing(Path(root, own + ".vl"), own))}' for own in RECORDED]
    RECORDED_FAMILIES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
