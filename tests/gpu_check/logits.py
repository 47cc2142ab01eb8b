"""`warmturn-server check` with sequences of other lengths: python -m ... MODEL DATA_DIR PRECISION LENGTH..."""

import sys
from pathlib import Path

from warmturn_server.models.compiled_model import Device, Precision
from warmturn_server.models.sources import ModelChoice
from warmturn_server.startup.loading import ModelLoader, ModelOptions

if __name__ == "__main__":
    model, data_dir, precision, *lengths = sys.argv[1:]
    loader = ModelLoader(ModelOptions(ModelChoice(model), Path(data_dir), Device.CUDA, Precision(precision), threads=4))
    comparisons = loader.check(list(map(int, lengths)))
    print(*comparisons, sep="\n")
    sys.exit(not all(comparison.passed for comparison in comparisons))
