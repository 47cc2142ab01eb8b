"""One sequence gives work to many threads, and no result depends on how many there are."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.runtime.kernels.operator_cases import RAGGED, Case
from warmturn_server.runtime.cpu import kernels
from warmturn_server.runtime.cpu.kernels.build import SOURCES


@pytest.fixture(scope="module")
def planners(tmp_path_factory):
    files = [Path(__file__).with_name("task_counts.c"), SOURCES / "attention_plan.c", SOURCES / "chain.c"]
    library = tmp_path_factory.mktemp("planners") / "planners.so"
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{SOURCES}", *files, "-o", library], check=True)
    return ctypes.CDLL(library)


def attention_tasks(planners, threads, heads, lengths, window=1 << 30):
    """Returns how many tasks attend, and how many merge their partial results. `lengths` are (cached, new)."""
    past, new = np.array(lengths, np.int32).T.copy()
    counts, starts = np.zeros(3, np.uintp), np.cumsum([0, *new], dtype=np.int32)
    planners.attention_tasks(counts.ctypes, threads, *heads, window, len(new), starts.ctypes, past.ctypes)
    return counts.tolist()[1:]


@pytest.mark.parametrize(
    ("threads", "heads", "lengths"),
    [
        (16, (9, 3), [(2047, 1)]),  # SmolLM2-135M
        (48, (9, 3), [(2047, 1)]),
        (16, (32, 8), [(255, 1)]),  # Llama 3 8B
        (128, (32, 8), [(32767, 1)]),
        (32, (9, 3), [(9, 1)] * 7 + [(8191, 1)]),
    ],
)
def test_one_long_cache_gives_every_thread_a_task(planners, threads, heads, lengths):
    assert attention_tasks(planners, threads, heads, lengths)[0] >= threads


def test_a_window_costs_no_tasks_for_the_tokens_before_it(planners):
    assert attention_tasks(planners, 16, (4, 1), [(9000, 1)], 512) <= attention_tasks(planners, 16, (4, 1), [(639, 1)])


@pytest.mark.parametrize(
    ("threads", "heads", "lengths"),
    [
        (1, (9, 3), [(2047, 1)]),
        (2, (9, 3), [(0, 256)]),  # a prompt's rows are enough
        (1024, (4, 1), [(999_999, 12)]),  # its partial results would take 144 MB
    ],
)
def test_a_cache_is_not_split_where_that_would_not_pay(planners, threads, heads, lengths):
    assert attention_tasks(planners, threads, heads, lengths)[1] == 0


@pytest.mark.parametrize(
    ("threads", "shape"), [(2, (576, 576)), (18, (576, 576)), (16, (576, 960)), (16, (4096, 4096))]
)
def test_one_row_of_a_matmul_gives_every_thread_a_task(planners, threads, shape):
    planners.matmul_tasks((counts := np.zeros(2, np.uintp)).ctypes, threads, *shape)
    assert counts[1] >= threads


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
