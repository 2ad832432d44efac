"""The loops do the work that the figures credit them with."""

import numpy as np
import pytest

from heddle.perf.hardware import ceiling, loops
from heddle.perf.hardware.loops import FORMS, LINE, PRODUCTS


@pytest.mark.parametrize("name", loops.usable_forms())
@pytest.mark.parametrize("kind", PRODUCTS)
def test_each_step_adds_all_its_products_to_each_sum(name, kind):
    form, source = FORMS[name], np.random.default_rng(0)
    if kind == "float32":
        sums, factor = source.random((form.sums, form.lanes), np.float32), source.random(form.lanes, np.float32)
        expected = sums * (1 + factor) ** 3
    else:
        sums = source.integers(-(2**31), 2**31, (form.sums, form.lanes), np.int32)
        factor, expected = source.integers(-60, 60, form.lanes * PRODUCTS[kind], kind), sums.copy()
        for _ in range(3):
            terms = expected.view(np.int16 if kind == "int16" else np.uint8).astype(np.int32) * factor
            expected += terms.reshape(*sums.shape, -1).sum(-1, dtype=np.int32)
    loop = loops.multiplying(form, kind)
    loop.run(sums.ctypes.data, factor.ctypes.data, 3)
    np.testing.assert_allclose(sums, expected, rtol=1e-5 * (kind == "float32"))


@pytest.mark.parametrize("name", loops.usable_forms())
def test_reading_takes_each_word_once(name):
    data = np.random.default_rng(0).integers(0, 1000, (4, 101 * LINE // 4), np.int32)
    sums, loop = np.zeros((4, FORMS[name].lanes), np.int32), loops.reading(FORMS[name], streams=4, ahead=1024)
    loop.run(sums.ctypes.data, data.ctypes.data, 101)
    assert sums.sum(1).tolist() == data.sum(1).tolist()


def test_a_models_size_turns_the_ceilings_into_tokens(bench, monkeypatch):
    monkeypatch.setattr(ceiling, "LEAST_BYTES", 2**22)
    monkeypatch.setattr(ceiling, "BYTES_A_THREAD", 0)
    flags = "ceiling", "--seconds=0.01", "--threads=1"
    [found] = bench.json(*flags, "--parameters=0.5B")
    assert found["one_user"]["16 bits"] == pytest.approx(found["bytes_per_second"] / 1e9)
    assert found["batched"]["int8"] == pytest.approx(found["operations_per_second"]["int8"] / 1e9)
    text = bench(*flags).stdout
    assert text.startswith(found["processor"]) and "GB/s" in text and "tokens/s" not in text
    assert "such as 360M" in bench("ceiling", "--parameters=many", status=2).stderr
