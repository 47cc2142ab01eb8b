"""One sequence gives work to many threads, and no result depends on how many there are."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.runtime.kernels.operator_cases import RAGGED, Case
from warmturn_server.runtime import kernels
from warmturn_server.runtime.kernels.build import SOURCES


@pytest.fixture(scope="module")
def planners(tmp_path_factory):
    files = [Path(__file__).with_name("task_counts.c"), SOURCES / "attention_plan.c", SOURCES / "chain.c"]
    library = tmp_path_factory.mktemp("planners") / "planners.so"
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{SOURCES}", *files, "-o", library], check=True)
    return ctypes.CDLL(library)


@pytest.mark.parametrize(
    ("threads", "heads", "window", "lengths", "expected"),
    [
        (16, (9, 3), None, [(2047, 1)], [3, 33, 3]),  # SmolLM2-135M
        (64, (9, 3), None, [(2047, 1)], [3, 48, 3]),
        (16, (32, 8), None, [(255, 1)], [8, 16, 8]),  # Llama 3 8B
        (128, (32, 8), None, [(32767, 1)], [8, 256, 8]),
        (16, (4, 1), 512, [(9000, 1)], [1, 5, 1]),  # only the spans in the window
        (1, (9, 3), None, [(2047, 1)], [3, 3, 0]),
        (2, (9, 3), None, [(0, 256)], [48, 48, 0]),  # a prompt's rows are enough
        (16, (9, 3), None, [(9, 1)] * 7 + [(8191, 1)], [24, 21 + 30, 24]),  # only the long one is split
        (1024, (4, 1), None, [(999_999, 12)], [1, 1, 0]),  # its partial results would take 144 MB
    ],
)
def test_the_tasks_that_store_attend_and_merge(planners, threads, heads, window, lengths, expected):
    past, new = np.array(lengths, np.int32).T.copy()
    counts, starts = np.zeros(3, np.uintp), np.cumsum([0, *new], dtype=np.int32)
    planners.attention_tasks(counts.ctypes, threads, *heads, window or 1 << 30, len(new), starts.ctypes, past.ctypes)
    assert counts.tolist() == expected


@pytest.mark.parametrize(
    ("threads", "shape", "expected"),
    [(16, (576, 576), 16), (16, (576, 960), 16), (64, (576, 576), 18), (16, (4096, 4096), 32), (2, (576, 576), 2)],
)
def test_a_matmul_has_a_task_for_every_thread_or_strip(planners, threads, shape, expected):
    planners.matmul_tasks((counts := np.zeros(2, np.uintp)).ctypes, threads, *shape)
    assert counts.tolist() == [1, expected]


@pytest.mark.parametrize("path", kernels.vector_paths())
@pytest.mark.parametrize("options", [{"kv_type": "fp16"}, {"window": 300, "sinks": True, "head_size": 80}])
def test_attention_is_the_same_with_more_threads_than_cores(monkeypatch, path, options):
    monkeypatch.setenv("WARMTURN_CPU_VECTORS", path)
    for lengths in [(1500, 1)], [(890, 20)], [*RAGGED, (700, 3)]:
        cases = [Case(lengths=lengths, **options) for _ in range(4)]
        outputs = [case.run(threads=threads) for case, threads in zip(cases, (1, 2, 16, 48), strict=True)]
        np.testing.assert_allclose(outputs[0], cases[0].expected_output(), atol=5e-4)
        for case, output in zip(cases, outputs, strict=True):
            np.testing.assert_array_equal(output, outputs[0])
            assert all(case.inputs[name].tobytes() == cases[0].inputs[name].tobytes() for name in ("keys", "values"))
