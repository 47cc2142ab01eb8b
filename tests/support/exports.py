"""ONNX exports, made by the real tools."""

import os
import subprocess
import sys
from pathlib import Path

from warmturn_server.models.compiled_model import Device, Target
from warmturn_server.models.sources import ModelChoice, open_source

EXPORTERS = Path(__file__).parents[2] / "build/exporters"
# Old Optimum expects the tracing exporter, which is no longer torch's default.
LEGACY_MAIN = """
import functools, runpy, torch
torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
runpy.run_module("optimum.exporters.onnx", run_name="__main__")
"""


def export(exporter, checkpoint, folder, precision="fp32", device="cpu", *extra_options):
    assert (EXPORTERS / exporter).exists(), "`make test-integration` installs the exporters"
    optimum_options = ["--model", checkpoint, "--task", "text-generation-with-past", "--framework", "pt", folder]
    arguments = {
        "genai": [
            *("-m", "onnxruntime_genai.models.builder", "--input", checkpoint, "--output", folder),
            *("--precision", precision, "--execution_provider", device, "--extra_options", "hf_token=false"),
            *extra_options,
        ],
        "optimum": ["-m", "optimum.commands.optimum_cli", "export", "onnx", "--dtype", precision, *optimum_options],
        "optimum-legacy": ["-c", LEGACY_MAIN, *optimum_options],
    }[exporter]
    env = {**os.environ, "PYTHONPATH": str(EXPORTERS / exporter), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=env, cwd=folder.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return folder


def open_export(folder, data_dir, onnx_file=None):
    source = open_source(ModelChoice(str(folder), onnx_file), data_dir)
    return source.prepare(Target(Device.CPU, source.precision), data_dir)
