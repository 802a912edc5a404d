"""Coaster in and beside PyTorch's CUDA graphs, on a real GPU."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import coaster
from mixing import mixer
from support import call_driver, fails, memory_with, noise, torch_capture

LENGTH = 1 << 16
DATA = noise(4 << 20)


def values_of(array):
    return np.unique(coaster.download(array)).tolist()


def current_stream(torch, gpu):
    return coaster.Stream.from_raw(torch.cuda.current_stream().cuda_stream, gpu)


# Each of these prepares a call that has nothing to do with the capture during which it is made.


def allocate_and_free(gpu, torch):
    return lambda: [coaster.Memory(64 << 20, gpu, pinned=pinned).close() for pinned in (False, True)]


def trim(gpu, torch):
    coaster.Memory(64 << 20, gpu).close()
    return gpu.trim


def upload_and_download(gpu, torch):
    return lambda: np.testing.assert_array_equal(coaster.upload(DATA, gpu).numpy(), DATA)


def copy_in_the_background(gpu, torch):
    def call():
        memory, stream = coaster.Memory(DATA.size, gpu), coaster.Stream(gpu)
        memory.copy_from(memory_with(DATA, "native"), stream)
        stream.record().synchronize()
        assert memory.read() == DATA.tobytes()

    return call


def prefetch_and_evict(gpu, torch):
    def call():
        tensor = coaster.upload(DATA, "native")
        tensor.prefetch(gpu)
        tensor.evict(gpu)
        gpu.synchronize()

    return call


def build_and_launch(gpu, torch):
    def call():
        tensor = coaster.Tensor(LENGTH, "int32", gpu)
        mixer(gpu)(tensor, coaster.Tensor(LENGTH, "int32"), 2)
        assert values_of(tensor) == [2]

    return call


def drop_exports(gpu, torch):
    exports = [torch.from_dlpack(coaster.upload(DATA, gpu))]
    with torch.cuda.stream(torch.cuda.Stream()):
        exports.append(torch.from_dlpack(coaster.upload(DATA, gpu)))
    return lambda: (exports.clear(), gpu.trim())


def read_and_close_imports(gpu, torch):
    theirs = torch.ones(LENGTH, device="cuda")
    tensors = [coaster.from_dlpack(theirs, device=gpu)]
    with torch.cuda.stream(torch.cuda.Stream()):
        tensors.append(coaster.from_dlpack(theirs, device=gpu))

    def call():
        for tensor in tensors:
            with tensor:
                assert values_of(tensor) == [1]

    return call


def use_a_new_backend(gpu, torch):
    return lambda: coaster.Memory(1 << 20, coaster.Backend("cuda")).fill(b"x")


BYSTANDERS = [
    allocate_and_free,
    trim,
    upload_and_download,
    copy_in_the_background,
    prefetch_and_evict,
    build_and_launch,
    drop_exports,
    read_and_close_imports,
    use_a_new_backend,
]


@contextmanager
def driver_capture(gpu, stream):
    """A capture in the strictest mode. Unlike PyTorch's own, one that fails spoils no later test."""
    graph = ctypes.c_void_p()
    call_driver(gpu, "cuStreamBeginCapture_v2", stream, 0)
    try:
        yield
    finally:
        call_driver(gpu, "cuStreamEndCapture", stream, ctypes.byref(graph))
    call_driver(gpu, "cuGraphDestroy", graph)


@pytest.mark.parametrize("prepare", BYSTANDERS)
@pytest.mark.parametrize("thread", ["same thread", "other thread"])
def test_a_call_leaves_a_capture_intact(gpu, torch, prepare, thread):
    call, stream = prepare(gpu, torch), torch.cuda.Stream()
    torch.cuda.synchronize()
    with driver_capture(gpu, stream.cuda_stream), ThreadPoolExecutor(1) as pool:
        if thread == "same thread":
            call()
        else:
            pool.submit(call).result()


def test_new_memory_is_zeroed_outside_the_graph(gpu, torch):
    mix, counter, nothing = mixer(gpu), coaster.Tensor(LENGTH, "int32", gpu), coaster.Tensor(LENGTH, "int32")
    with torch_capture(torch) as graph:
        mix(counter, nothing, 1, current_stream(torch, gpu))
    nothing.close()
    del mix
    for _ in range(3):
        graph.replay()
    assert values_of(counter) == [13]


def test_a_raw_pointer_is_captured_without_its_zeroing(gpu, torch):
    memory = coaster.Memory(4 * LENGTH, gpu)

    class Pointer:
        def __init__(self, address):
            description = {"shape": (LENGTH,), "typestr": "<i4", "data": (address, False), "version": 2}
            self.__cuda_array_interface__ = description

    with torch_capture(torch) as graph:
        theirs = torch.as_tensor(Pointer(memory.raw(stream=current_stream(torch, gpu))), device="cuda")
        theirs += 1
    for _ in range(10):
        graph.replay()
    assert np.unique(np.frombuffer(memory.read(), np.int32)).tolist() == [10]


def test_a_graph_mixes_both_libraries_and_keeps_its_memory(gpu, torch):
    source, result = torch.zeros((2, LENGTH), dtype=torch.int32, device="cuda")
    loans = [coaster.from_dlpack(array, device=gpu).acquire() for array in (source, result)]
    scratch, pinned = coaster.Memory(4 * LENGTH, gpu), coaster.Memory(4 * LENGTH, gpu, pinned=True)
    with torch_capture(torch) as graph, current_stream(torch, gpu) as stream, scratch:
        source += 1
        scratch.copy_from(loans[0], stream)
        loans[1].copy_from(scratch, stream)
        result *= 2
        pinned.copy_from(loans[1], stream)
    gpu.trim()
    bystander = coaster.Memory(4 * LENGTH, gpu)
    for number, side in enumerate([None, torch.cuda.Stream(), torch.cuda.Stream()], 1):
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000)
            graph.replay()
        assert np.unique(pinned.array(np.int32)).tolist() == [2 * number]
    assert not any(bystander.read())


def test_what_cannot_be_captured_leaves_the_capture_intact(gpu, torch):
    theirs, memory = torch.zeros(LENGTH, device="cuda"), coaster.Memory(64, gpu)
    tensor = coaster.Tensor(4, backend=gpu)
    with torch_capture(torch) as graph:
        stream = current_stream(torch, gpu)
        for call in stream.synchronize, stream.record, lambda: memory.write(b"x", 0, stream):
            with fails("UNSUPPORTED"):
                call()
        with fails("UNSUPPORTED"):
            torch.from_dlpack(tensor)
        for call in coaster.from_dlpack, coaster.download:
            with pytest.raises(BufferError):
                call(theirs)
        theirs += 1
    graph.replay()
    assert values_of(theirs) == [1]


def test_torchs_capture_survives_every_call(gpu, torch):
    theirs = torch.zeros(LENGTH, device="cuda")
    calls = [prepare(gpu, torch) for prepare in BYSTANDERS]
    with torch_capture(torch) as graph:
        for call in calls:
            theirs += 1
            call()
    graph.replay()
    assert values_of(theirs) == [len(calls)]
