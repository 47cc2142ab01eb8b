"""Has the makers' own code pack a tiny model, and unpack it again. As a script, it writes into the folder it is given.

It needs a process of its own, for its older compressed-tensors.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support.exports import EXPORTERS
from tests.support.quantized import asymmetric, compressed_tensors, write_pair

PACKAGES = EXPORTERS / "quantizers"


def write_all(root):
    """Writes a pair of checkpoints for each of `CASES`."""
    assert PACKAGES.exists(), "`make test-integration` installs the quantizers"
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-m", __name__, root], env=env, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]
    return root


def _rounded(values, bits, *, desc_act=False):
    """Returns a linear layer on the grid of groups of 32, and its scales, zero points and groups."""
    import torch

    groups = np.arange(values.shape[1]) // 32
    groups = np.random.default_rng(0).permutation(groups) if desc_act else groups
    values = values.copy()
    values[::11, groups == 1] = np.abs(values[::11, groups == 1])  # these get a zero point of 0
    exact, _, zeros, scales = asymmetric(values, bits, groups)
    assert not zeros.all()
    linear = torch.nn.Linear(*values.shape[::-1], bias=False).requires_grad_(False)
    linear.weight.copy_(torch.tensor(exact))
    return linear, torch.tensor(scales.T).float(), torch.tensor(zeros.T).float(), torch.tensor(groups).int()


def _arrays(layer):
    parts = ("qweight", "qzeros", "scales", "g_idx")
    return {name: values.numpy() for name, values in layer.state_dict().items() if name in parts}


def gptqmodel(bits, form="gptq", *, desc_act=False):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = QuantizeConfig(bits=bits, group_size=32, sym=False, desc_act=desc_act, format=form)
    config.meta_set_versionable("quantizer", [f"gptqmodel:{sys.modules['gptqmodel'].__version__}"])

    def quantize(values):
        linear, scales, zeros, groups = _rounded(values, bits, desc_act=desc_act)
        layer = TorchLinear(bits, 32, False, desc_act, linear.in_features, linear.out_features)
        layer.pack_original(linear, scales, zeros, groups)
        if form == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, config)
        return linear.weight.numpy(), _arrays(layer)

    return quantize, config.to_dict()


def autogptq(bits):
    import torch
    from auto_gptq.nn_modules.qlinear.qlinear_cuda_old import QuantLinear

    def quantize(values):
        linear, scales, zeros, groups = _rounded(values, bits)
        layer = QuantLinear(
            bits, 32, linear.in_features, linear.out_features, False, use_cuda_fp16=False, weight_dtype=torch.float32
        )
        # It cannot store a zero point of 0, so what counts is what it reads back.
        layer.pack(linear, scales, zeros.clamp(min=1) if bits == 3 else zeros, groups)
        return layer(torch.eye(linear.in_features)).T.numpy(), _arrays(layer)

    return quantize, {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": False}


def autoawq():
    from awq.modules.linear.gemm import WQLinear_GEMM

    def quantize(values):
        linear, scales, zeros, _ = _rounded(values, 4)
        layer = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
        return linear.weight.numpy(), _arrays(layer)

    return quantize, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}


def _early_compressed_tensors(bits, symmetric):
    weights = {"num_bits": bits, "strategy": "group", "group_size": 32, "symmetric": symmetric}
    return compressed_tensors(weights, "pack-quantized")


CASES = {
    **{f"GPTQModel in {bits} bits": (gptqmodel, bits) for bits in (2, 3, 4, 8)},
    "GPTQModel's second version": (gptqmodel, 4, "gptq_v2"),
    "GPTQModel in activation order": (lambda: gptqmodel(4, desc_act=True),),
    **{f"AutoGPTQ in {bits} bits": (autogptq, bits) for bits in (3, 4) if (PACKAGES / "auto_gptq").exists()},
    "AutoAWQ": (autoawq,),
    **{f"compressed-tensors 0.17 in {bits} bits": (_early_compressed_tensors, bits, bits > 5) for bits in (3, 5, 6, 7)},
}

if __name__ == "__main__":
    sys.path.insert(0, str(PACKAGES))
    # These packages' own imports no longer work with today's transformers, and their packing needs none of them.
    for package in ("auto_gptq", "awq", "awq.modules", "awq.modules.linear"):
        if spec := importlib.util.find_spec(package):
            sys.modules[package] = importlib.util.module_from_spec(spec)
    for name, (maker, *arguments) in CASES.items():
        write_pair(Path(sys.argv[1], name), *maker(*arguments))
