"""The garbage collector rests while a kernel is lowered, and is then as the program had it."""

import contextlib
import gc

import pytest

import pallas_ops
from pallas_ops._core.simt import mlir_text
from tests.support import offline
from tests.support.data import normal


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("is_enabled", [True, False])
def test_lowering_leaves_the_collector_as_it_was(monkeypatch, request, is_enabled, fails):
    function_of = mlir_text.function_of
    seen = []

    def spy(code):
        seen.append(gc.isenabled())
        if fails:
            raise MemoryError
        return function_of(code)

    def pool(x):
        return pallas_ops.adaptive_avg_pool2d(x, 4, implementation="mosaic")

    monkeypatch.setattr(mlir_text, "function_of", spy)
    request.addfinalizer(gc.enable)
    if not is_enabled:
        gc.disable()
    with pytest.raises(MemoryError) if fails else contextlib.nullcontext():
        offline.lower(pool, normal((8, 8, 48)))
    assert seen == [False]
    assert gc.isenabled() == is_enabled
