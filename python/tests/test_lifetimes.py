"""Nothing dangles, nothing deadlocks on the GIL, and a process may exit or fork at any point."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coaster
from support import NativeFunction, fails, memory_with, noise, run_python

HOLDERS = {
    "memoryview": lambda memory: memory.buffer()[:],
    "array": lambda memory: memory.array()[:],
    "ndarray": lambda memory: np.ndarray(memory.size, np.uint8, memory.buffer()),
    "view": lambda memory: memory.view().array(),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_holder_outlives_its_memory(native, hold):
    with memory_with(noise(4096), native) as memory:
        holder = hold(memory)
    del memory
    native.trim()
    coaster.Memory(4096, native).fill(b"\0")
    assert bytes(holder) == noise(4096).tobytes()
    assert native.stats().live_count == 1
    del holder
    assert native.stats().live_count == 0


def test_an_array_prolongs_its_loan(device):
    tensor = coaster.Tensor(2)
    with tensor.acquire() as loan:
        values = loan.array()
    with fails("BUSY"):
        tensor.acquire(device)
    values[:] = 3
    del values
    assert tensor.on(device).numpy().tolist() == [3, 3]


def test_a_loan_ends_at_close_whatever_refers_to_it(device):
    tensor = coaster.Tensor(4, "uint8")
    with tensor.acquire() as loan:
        inner = loan.view(1).view(1, 1)
        inner.array()[:] = 5
        # The traceback keeps the frames, and with them the loan's handle.
        with pytest.raises(coaster.Error) as _caught:
            loan.write(noise(10)[::-1])
    assert inner.closed
    assert tensor.on(device).numpy().tolist() == [0, 0, 5, 0]


@pytest.mark.parametrize("call", ["fill", "write", "copy_from", "copy_region_from"])
def test_an_array_sees_background_work_on_its_memory(backend, call):
    size = 1 << 20
    pinned, stream = coaster.Memory(size, backend, pinned=True), coaster.Stream(backend)
    values, sevens = pinned.array(), np.full(size, 7, np.uint8)
    source = memory_with(sevens, backend)
    arguments = {
        "fill": (b"\7",),
        "write": (sevens, 0),
        "copy_from": (source,),
        "copy_region_from": (source, coaster.Region((1024, 1024, 1))),
    }
    getattr(pinned.view(), call)(*arguments[call], stream)
    assert values[-1] == 7
    assert_array_equal(values, sevens)


def test_an_array_may_be_refilled_after_a_background_upload(backend):
    pinned, stream = coaster.Memory(1 << 20, backend, pinned=True), coaster.Stream(backend)
    values, targets = pinned.view().array(), [coaster.Memory(1 << 20, backend) for _ in range(3)]
    for number, target in enumerate(targets):
        values[:] = number
        target.copy_from(pinned, stream)
    assert [set(target.read()) for target in targets] == [{0}, {1}, {2}]


def test_work_stays_in_the_background_once_the_arrays_are_gone(native):
    gate, opened = threading.Event(), []
    kernel = coaster.Kernel.from_function(NativeFunction(lambda *_: opened.append(gate.wait(30))), native)
    memory, stream = coaster.Memory(1, native), coaster.Stream(native)
    memory.array()[:] = 1
    kernel.launch(1, memory, stream=stream)
    memory.fill(b"x", stream)
    gate.set()
    assert (memory.read(), opened) == (b"x", [True])


def test_an_export_outlives_its_tensor_and_ends_on_any_thread(native):
    with coaster.upload(noise(4096), native) as tensor:
        holders = [np.from_dlpack(tensor)]
    native.trim()
    assert_array_equal(holders[0], noise(4096))
    with ThreadPoolExecutor() as pool:
        pool.submit(holders.clear).result()
    assert native.stats().live_count == 0


def test_an_adopted_buffer_cannot_move():
    data = bytearray(8)
    with coaster.Memory.from_buffer(data), pytest.raises(BufferError):
        data.clear()
    data.clear()


def test_closed_objects_say_so(native):
    memory, tensor, stream = coaster.Memory(1, native), coaster.Tensor(1), coaster.Stream(native)
    for closable in memory, tensor, stream, stream:
        closable.close()
    assert "closed" in repr(memory)
    uses = memory.read, memory.buffer, tensor.numpy, tensor.__dlpack__, stream.record
    for use in *uses, lambda: coaster.Memory(1, native).write(b"x", stream=stream):
        with fails("STALE_HANDLE", "closed"):
            use()


WAITS = {
    "read": lambda memory, stream: memory.read_into(bytearray(1)),
    "write": lambda memory, stream: memory.write(b"x"),
    "batch": lambda memory, stream: coaster.write_batch([(memory, 0, b"x")]),
    "buffer": lambda memory, stream: memory.buffer(),
    "free": lambda memory, stream: memory.close(),
    "stream": lambda memory, stream: stream.synchronize(),
    "event": lambda memory, stream: stream.record().synchronize(),
    "backend": lambda memory, stream: memory.backend.synchronize(),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_waits_release_the_gil(native, wait):
    """The kernel is Python, so a wait that kept the GIL would never end."""
    gate, finished = threading.Event(), []
    kernel = coaster.Kernel.from_function(NativeFunction(lambda *_: finished.append(gate.wait())), native)
    memory, stream = coaster.Memory.from_buffer(bytearray(1), native), coaster.Stream(native)
    kernel.launch(1, memory, stream=stream)
    del kernel
    threading.Timer(0.01, gate.set).start()
    wait(memory, stream)
    assert finished == [True]


def test_threads_share_a_backend(backend):
    def round_trips(seed):
        data = noise(200_000, seed=seed)
        return all(np.array_equal(coaster.upload(data, backend).numpy(), data) for _ in range(10))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(round_trips, range(4)))
    assert backend.stats().live_count == 0


def test_exit_with_everything_alive(backend):
    output = run_python(f"""if True:
        import atexit, threading
        late = []
        atexit.register(late.clear)
        import coaster, numpy as np

        backend = coaster.get_backend("{backend.framework}")
        def things():
            imported = coaster.from_dlpack(np.ones(1 << 20))
            imported.prefetch(backend)
            adopted, stream = coaster.Memory.from_buffer(bytearray(1 << 22)), coaster.Stream(backend)
            adopted.copy_from(coaster.Memory(1 << 22, backend), stream)
            uploaded = coaster.upload(np.ones(1 << 20), backend)
            chain = np.from_dlpack(coaster.from_dlpack(uploaded.numpy()))
            return [imported, adopted, stream, uploaded.__dlpack__(), chain]
        def churn():
            while True:
                np.from_dlpack(coaster.from_dlpack(np.ones(8)))

        late += things()
        cycle = things()
        cycle.append(cycle)
        threading.Thread(target=churn, daemon=True).start()
        print(cycle[4].sum())
    """)
    assert float(output) == 1 << 20


def test_a_forked_child_keeps_its_arrays_and_gets_new_backends():
    output = run_python("""if True:
        import os, sys, warnings, coaster, numpy as np
        warnings.simplefilter("ignore", DeprecationWarning)
        tensor = coaster.upload(np.ones(1 << 20), "native")
        array = tensor.numpy()
        if os.fork() == 0:
            try:
                tensor.numpy()
            except coaster.Error as error:
                print(error.status.name, coaster.upload(array, "native").numpy().sum())
            sys.exit()
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert output == "FORKED 1048576.0\n"
