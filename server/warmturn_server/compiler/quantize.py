"""Block-wise int8 weights, in the form that MatMulNBits reads."""

import numpy as np
from numpy.typing import NDArray

# Blocks of 64 are faster, but nearly double the KL divergence from fp32.
BLOCK_SIZE = 32


def num_blocks(width: int) -> int:
    return -(-width // BLOCK_SIZE)


def quantize_int8(rows: NDArray[np.float32]) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Returns levels [rows, blocks, BLOCK_SIZE] around the implied zero point 128, and scales [rows, blocks]."""
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK_SIZE)))
    blocks = padded.reshape(len(rows), -1, BLOCK_SIZE)
    scales = np.abs(blocks).max(axis=2) / np.float32(127)
    levels = np.rint(blocks / np.where(scales > 0, scales, np.float32(1))[:, :, None]).clip(-127, 127)
    return (levels + 128).astype(np.uint8), scales
