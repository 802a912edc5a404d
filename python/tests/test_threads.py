import os

import pytest

import coaster


@pytest.fixture(autouse=True)
def default_threads_afterwards():
    yield
    coaster.set_threads()


def test_set_threads_places_the_librarys_threads():
    cpu = max(os.sched_getaffinity(0))
    backend = coaster.Backend("native")
    coaster.set_threads(2, {cpu})
    before = set(os.listdir("/proc/self/task"))
    with coaster.Stream(backend) as stream, coaster.Memory(1 << 20, backend) as memory:
        memory.fill(b"x", stream)
        stream.synchronize()
        started = set(os.listdir("/proc/self/task")) - before
        assert {cpu} in [os.sched_getaffinity(int(thread)) for thread in started]


@pytest.mark.parametrize("cpu", [-1, 1023, 1 << 40])
def test_a_cpu_that_does_not_exist_is_named(cpu):
    with pytest.raises(coaster.Error, match=f"^INVALID_ARGUMENT: cpus: .*{cpu}"):
        coaster.set_threads(cpus=[cpu])
