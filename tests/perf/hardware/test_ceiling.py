"""The loops do the work that the figures credit them with."""

import numpy as np
import pytest

from heddle.perf.hardware import ceiling, instruction_sets, loops
from heddle.perf.hardware.instruction_sets import INSTRUCTION_SETS
from heddle.perf.hardware.loops import CACHE_LINE_BYTES, PRODUCTS_PER_LANE


@pytest.mark.parametrize("name", instruction_sets.supported())
@pytest.mark.parametrize("dtype", PRODUCTS_PER_LANE)
def test_each_iteration_adds_all_its_products_to_each_sum(name, dtype):
    isa = INSTRUCTION_SETS[name]
    form = isa.form
    rng = np.random.default_rng(0)
    if dtype == "float32":
        sums = rng.random((form.sums, form.lanes), np.float32)
        factor = rng.random(form.lanes, np.float32)
        expected = sums * (1 + factor) ** 3
    else:
        sums = rng.integers(-(2**31), 2**31, (form.sums, form.lanes), np.int32)
        factor = rng.integers(-60, 60, form.lanes * PRODUCTS_PER_LANE[dtype], dtype)
        expected = sums.copy()
        for _ in range(3):
            terms = expected.view(np.int16 if dtype == "int16" else np.uint8).astype(np.int32) * factor
            expected += terms.reshape(*sums.shape, -1).sum(-1, dtype=np.int32)
    loop = loops.multiplying(isa, dtype)
    loop.run(sums.ctypes.data, factor.ctypes.data, 3)
    np.testing.assert_allclose(sums, expected, rtol=1e-5 if dtype == "float32" else 0)


@pytest.mark.parametrize("name", instruction_sets.supported())
def test_reading_takes_each_word_once(name):
    data = np.random.default_rng(0).integers(0, 1000, (4, 101 * CACHE_LINE_BYTES // 4), np.int32)
    isa = INSTRUCTION_SETS[name]
    sums = np.zeros((4, isa.form.lanes), np.int32)
    loop = loops.reading(isa, streams=4, prefetch_bytes=1024)
    loop.run(sums.ctypes.data, data.ctypes.data, 101)
    assert sums.sum(1).tolist() == data.sum(1).tolist()


def test_a_models_size_turns_the_ceilings_into_tokens(bench, monkeypatch):
    monkeypatch.setattr(ceiling, "MIN_BYTES", 2**22)
    monkeypatch.setattr(ceiling, "BYTES_PER_THREAD", 0)
    flags = "ceiling", "--seconds=0.01", "--threads=1"
    [found] = bench.json(*flags, "--parameters=0.5B")
    assert found["one_user"]["16 bits"] == pytest.approx(found["bytes_per_second"] / 1e9)
    assert found["batched"]["int8"] == pytest.approx(found["operations_per_second"]["int8"] / 1e9)
    text = bench(*flags).stdout
    assert text.startswith(found["processor"]) and "GB/s" in text and "tokens/s" not in text
    assert "such as 360M" in bench("ceiling", "--parameters=many", status=2).stderr


def test_a_containers_limits_bound_the_threads_and_the_memory(bench, monkeypatch):
    monkeypatch.setattr(ceiling, "usable_cores", lambda: 1)
    monkeypatch.setattr(ceiling, "free_memory", lambda: 2**24)
    [found] = bench.json("ceiling", "--seconds=0.01")
    assert (found["threads"], found["bytes_read"]) == (1, 2**22)
