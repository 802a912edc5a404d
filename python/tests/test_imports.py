"""An import is live: its producer's writes are seen, and the library's are back in time."""

import threading
import weakref

import numpy as np
import pytest

import coaster
from mixing import mixer
from support import Foreign, fails, fake_cuda

LENGTH = 256


@pytest.fixture(params=["numpy", "torch"])
def zeros(request):
    library = pytest.importorskip(request.param)
    return lambda: library.zeros(LENGTH, dtype=library.int32)


@pytest.fixture(params=["blocking", "stream"])
def stream(request, device):
    return coaster.Stream(device) if request.param == "stream" else None


def values_of(array):
    return set(array.tolist())


def test_each_batch_is_read(device, zeros, stream):
    mix, batch = mixer(device), zeros()
    imported, results = coaster.from_dlpack(batch), [coaster.Tensor(LENGTH, "int32") for _ in range(4)]
    for number, result in enumerate(results):
        batch[:] = number
        mix(result, imported, 0, stream)
    assert [values_of(result.numpy()) for result in results] == [{0}, {1}, {2}, {3}]


def test_a_result_is_back_at_once_and_a_later_write_survives(device, zeros, stream):
    array = zeros()
    with coaster.from_dlpack(array) as tensor:
        mixer(device)(tensor, coaster.Tensor(LENGTH, "int32"), 5, stream)
        assert values_of(array) == {5}
        array[:] = 6
    assert values_of(array) == {6}


def test_two_imports_of_one_array_agree(device, zeros, stream):
    mix, array, nothing = mixer(device), zeros(), coaster.Tensor(LENGTH, "int32")
    with coaster.from_dlpack(array) as first, coaster.from_dlpack(array) as second:
        mix(first, nothing, 1, stream)
        mix(second, nothing, 1, stream)
    assert values_of(array) == {4}


@pytest.mark.parametrize("is_exclusive", [False, True], ids=["live", "exclusive"])
def test_the_write_back_does_not_depend_on_other_threads(device, zeros, is_exclusive):
    stop = threading.Event()

    def disturb():
        while not stop.is_set():
            device.report()
            coaster.Memory(4096, device)

    thread = threading.Thread(target=disturb)
    thread.start()
    try:
        for number in range(1, 150):
            array = zeros()
            with coaster.from_dlpack(array) as tensor:
                if is_exclusive:
                    tensor.advise("exclusive")
                with tensor.acquire(device) as loan:
                    loan.fill(np.int32(number))
            assert values_of(array) == {number}
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("advice", ["exclusive", "EXCLUSIVE", coaster.Advice.EXCLUSIVE], ids=repr)
def test_an_exclusive_import_moves_once(device, advice):
    array = np.zeros(LENGTH, np.int32)
    with coaster.from_dlpack(array) as tensor:
        tensor.advise(advice)
        for _ in range(3):
            with tensor.acquire(device) as loan:
                loan.view(0, 4).fill(np.int32(1))
        assert (device.stats().bytes_in, device.stats().bytes_out) == (array.nbytes, 0)
    assert array[:2].tolist() == [1, 0]


def test_a_failed_write_back_is_raised_by_close(cuda):
    controls = fake_cuda()
    if not controls:
        pytest.skip("only the fake driver fails on demand")
    loan = coaster.from_dlpack(np.zeros(LENGTH, np.int32)).acquire(cuda)
    loan.fill(np.int32(1))
    controls.fail(b"cuMemcpy", 1, True)
    try:
        with pytest.raises(coaster.Error, match="cuMemcpy"):
            loan.close()
    finally:
        controls.clear()
    assert loan.closed


def test_unknown_advice_is_refused():
    with fails("INVALID_ARGUMENT", "exclusive"):
        coaster.Tensor(1).advise("shared")


def test_the_producer_is_released_when_the_last_part_closes():
    array = np.zeros(4)
    watch = weakref.ref(array)
    with coaster.from_dlpack(array).reshape((2, 2)).on("native") as tensor, tensor.acquire():
        del array
        assert watch() is not None
    assert watch() is None


def test_a_view_does_not_delay_the_write_back(device, zeros):
    array = zeros()
    with coaster.from_dlpack(array).acquire(device) as loan:
        view = loan.view()
        view.fill(np.int32(3))
    assert values_of(array) == {3}


def test_an_array_does_not_delay_the_write_back(device):
    producer = coaster.Tensor(LENGTH, "int32", device)
    with coaster.from_dlpack(Foreign(producer), device=device) as tensor:
        with tensor.acquire("native") as loan:
            values = loan.array()
            values += 3
        assert values_of(producer.numpy()) == values_of(values) == {3}
        assert not values.flags.writeable
        with producer.acquire() as loan:
            loan.fill(np.int32(4))
        del values
    assert values_of(producer.numpy()) == {4}


@pytest.mark.parametrize("access", ["read", "read_write"])
def test_an_array_of_an_earlier_loan_does_not_make_the_next_stale(device, access):
    producer = coaster.Tensor(LENGTH, "int32", device)
    tensor = coaster.from_dlpack(Foreign(producer), device=device)
    for number in range(3):
        with producer.acquire() as loan:
            loan.fill(np.int32(number))
        with tensor.acquire("native", access) as loan:
            values = loan.array()
        assert values_of(values) == {number}
