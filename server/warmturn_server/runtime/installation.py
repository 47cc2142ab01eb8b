"""Checks which ONNX Runtime is installed, without importing it."""

from importlib import metadata, util
from pathlib import Path

from warmturn_server.errors import StartupError

INSTALL_HINT = "from a clone, run `pip install '.[gpu]'` for an NVIDIA GPU, or `pip install '.[cpu]'`"


def require_one_runtime() -> None:
    """Raises unless exactly one ONNX Runtime wheel is installed. pip lets the two overwrite each other."""
    spec = util.find_spec("onnxruntime")
    if spec is None or spec.origin is None:
        raise StartupError(f"ONNX Runtime is not installed: {INSTALL_HINT}")
    site = [str(Path(spec.origin).parent.parent)]
    if all(list(metadata.distributions(name=name, path=site)) for name in ("onnxruntime", "onnxruntime-gpu")):
        raise StartupError(
            "both onnxruntime and onnxruntime-gpu are installed, and they overwrite each other's files: "
            f"run `pip uninstall -y onnxruntime onnxruntime-gpu`; then, {INSTALL_HINT}"
        )
