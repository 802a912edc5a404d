"""Each random program must read the same with and without a synchronize after every step."""

import numpy as np
import pytest

import coaster
from random_programs import Cpu, Gpu, Run, expected_results, generate

STEPS = 120


def check_program(machine, seed):
    steps = generate(seed, STEPS)
    expected = expected_results(steps)
    for synchronize_each_step in True, False:
        results = Run(machine).results(steps, synchronize_each_step)
        assert results.keys() == expected.keys()
        wrong = [number for number in expected if not np.array_equal(results[number], expected[number])]
        if wrong:
            listing = "\n".join(f"{number}: {step}" for number, step in enumerate(steps[: wrong[0] + 1]))
            pytest.fail(f"with {synchronize_each_step=}, steps {wrong} read wrong values:\n{listing}")


@pytest.mark.parametrize("seed", range(3))
def test_with_torch_on_the_cpu(torch, backend, seed):
    home = backend if backend.framework is coaster.Framework.NATIVE else coaster.get_backend("native")
    check_program(Cpu(home, backend, torch), seed)


@pytest.mark.parametrize("seed", range(16))
def test_with_torch_and_cupy_on_the_gpu(gpu, torch, cupy, seed):
    check_program(Gpu(gpu, torch, cupy), seed)
