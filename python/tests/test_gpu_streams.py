"""Arrays that are shared with PyTorch and CuPy stay ordered with their streams, on a real GPU."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest

import coaster
from mixing import mixer
from support import STALL_CYCLES

LENGTH = 1 << 18
ROUNDS = range(1, 5)


def stall(torch):
    torch.cuda._sleep(STALL_CYCLES // 6)


def share(torch, gpu, how):
    """Zeros, as Coaster's tensor and PyTorch's."""
    if how == "export":
        tensor = coaster.Tensor(LENGTH, "int32", gpu)
        return tensor, torch.from_dlpack(tensor)
    theirs = torch.zeros(LENGTH, dtype=torch.int32, device="cuda")
    return coaster.from_dlpack(theirs, device=gpu), theirs


@pytest.mark.parametrize("how", ["export", "import"])
@pytest.mark.parametrize("call", ["blocking", "kept loan", "new loan", "launch"])
def test_coaster_reads_each_write_of_torch(gpu, torch, how, call):
    tensor, theirs = share(torch, gpu, how)
    stream, mix = None if call == "blocking" else coaster.Stream(gpu), mixer(gpu)
    kept = tensor.acquire() if call == "kept loan" else None
    results = [coaster.Tensor(LENGTH, "int32", gpu) for _ in ROUNDS]
    for number, result in zip(ROUNDS, results, strict=True):
        stall(torch)
        theirs.fill_(number)
        if call == "launch":
            mix(result, tensor, 0, stream)
        else:
            result.acquire().copy_from(kept or tensor.acquire(access="read"), stream)
    assert [np.unique(result.numpy()).tolist() for result in results] == [[number] for number in ROUNDS]


@pytest.mark.parametrize("how", ["export", "import"])
def test_torch_reads_each_write_of_coaster(gpu, torch, how):
    tensor, theirs = share(torch, gpu, how)
    stream, loan, results = coaster.Stream(gpu), tensor.acquire(), []
    for number in ROUNDS:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.raw)):
            stall(torch)
        loan.fill(np.int32(number), stream)
        results.append(theirs.clone())
    assert [np.unique(result.cpu().numpy()).tolist() for result in results] == [[number] for number in ROUNDS]


@pytest.mark.parametrize("how", ["export", "import"])
def test_an_array_shared_on_a_side_stream_is_followed_everywhere(gpu, torch, how):
    side, results = torch.cuda.Stream(), []
    with torch.cuda.stream(side):
        tensor, theirs = share(torch, gpu, how)
    for number, stream in zip(ROUNDS, [side, side, None, torch.cuda.Stream()], strict=True):
        with torch.cuda.stream(stream):
            stall(torch)
            theirs.fill_(number)
        results.append(np.unique(tensor.numpy()).tolist())
    assert results == [[number] for number in ROUNDS]


@pytest.mark.parametrize("kind", ["side", "per-thread"])
def test_an_import_on_cupys_current_stream_is_followed(gpu, torch, cupy, kind):
    stream, results = cupy.cuda.Stream(non_blocking=True) if kind == "side" else cupy.cuda.Stream.ptds, []
    with stream:
        theirs = cupy.zeros(LENGTH, cupy.uint8)
        tensor = coaster.from_dlpack(theirs)
        for number in ROUNDS:
            if kind == "side":
                with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                    stall(torch)
            theirs.data.memset_async(number, theirs.nbytes, stream)
            results.append(np.unique(tensor.numpy()).tolist())
    assert results == [[number] for number in ROUNDS]


def test_a_host_loan_of_an_import_is_fetched_and_written_back(gpu, torch):
    tensor, theirs = share(torch, gpu, "import")
    for number in ROUNDS:
        stall(torch)
        theirs += 1
        with tensor.acquire("native") as loan:
            values = loan.array()
            values += 10
        assert np.unique(theirs.cpu().numpy()).tolist() == [11 * number]


@pytest.mark.parametrize("size", [LENGTH, 64], ids=["large", "small"])
def test_a_dropped_export_is_not_reused_under_a_side_stream(gpu, torch, size):
    side, results = torch.cuda.Stream(), []
    for number in range(8):
        theirs = torch.from_dlpack(coaster.upload(np.full(size, number, np.int32), gpu))
        side.wait_stream(torch.cuda.current_stream())
        theirs.record_stream(side)
        with torch.cuda.stream(side):
            stall(torch)
            results.append(theirs.clone())
    torch.cuda.synchronize()
    assert [np.unique(result.cpu().numpy()).tolist() for result in results] == [[n] for n in range(8)]


def test_a_tensor_waits_for_its_dropped_export(gpu, torch):
    tensor, theirs = share(torch, gpu, "export")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    theirs.record_stream(side)
    with torch.cuda.stream(side):
        stall(torch)
        theirs.fill_(5)
    del theirs
    assert np.unique(tensor.numpy()).tolist() == [5]


@contextmanager
def unrelated_work(torch, cupy):
    """Keeps a stream busy until the block ends. A block that waits for it is let go, and fails."""
    spin = cupy.RawKernel('extern "C" __global__ void spin(volatile int *done) { while (!*done); }', "spin")
    pinned, stream = torch.zeros(1, dtype=torch.int32).pin_memory(), cupy.cuda.Stream(non_blocking=True)
    done = pinned.numpy()
    watchdog = threading.Timer(2, done.fill, [1])
    with stream:
        spin((1,), (1,), (np.uint64(pinned.data_ptr()),))
    watchdog.start()
    try:
        yield
        assert not done[0], "the call waited for unrelated work"
    finally:
        watchdog.cancel()
        watchdog.join()
        done.fill(1)
        stream.synchronize()


def drop_an_export_of_a_side_stream(gpu, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        return [torch.from_dlpack(coaster.upload(np.ones(LENGTH), gpu))].clear


def close_an_import(gpu, torch):
    return share(torch, gpu, "import")[0].close


def close_an_import_of_a_side_stream(gpu, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        return close_an_import(gpu, torch)


def copy_a_first_region(gpu, torch):
    source, target = coaster.Memory(1 << 20, gpu), coaster.Memory(1 << 20, gpu)
    return lambda: target.copy_region_from(source, coaster.Region((4, 4096, 2), src_pitch=(16, 1 << 17)))


def free_a_program(gpu, torch):
    return [mixer(gpu)].clear


def upload_and_download(gpu, torch):
    def call():
        assert coaster.download(torch.from_dlpack(coaster.upload(np.ones(LENGTH), gpu))).all()

    call()
    return call


def download_on_a_side_stream(gpu, torch):
    side, theirs = torch.cuda.Stream(), torch.ones(LENGTH, device="cuda")

    def call():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            assert coaster.download(theirs).all()

    call()
    return call


@pytest.mark.parametrize(
    "prepare",
    [
        drop_an_export_of_a_side_stream,
        close_an_import,
        close_an_import_of_a_side_stream,
        copy_a_first_region,
        free_a_program,
        upload_and_download,
        download_on_a_side_stream,
    ],
)
def test_a_call_does_not_wait_for_unrelated_work(gpu, torch, cupy, prepare):
    call = prepare(gpu, torch)
    torch.cuda.synchronize()
    with unrelated_work(torch, cupy):
        call()
