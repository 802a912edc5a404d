"""Random programs in which PyTorch, CuPy and Coaster share arrays, and two ways to run them.

The programs keep the other libraries' rules. Work on a side stream first waits for the default stream, and
the default stream waits for it before the array's next use. An array may be dropped without that wait, unless
its memory is CuPy's, which has no record_stream. Coaster's own streams are never waited for.
"""

import random
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace

import numpy as np

import coaster
from mixing import mix, mixer
from support import STALL_CYCLES, torch_capture

LENGTH = 1 << 14
SLOTS, GRAPHS, SIDE_STREAMS, OWN_STREAMS = 4, 2, 2, 2


def generate(seed, count):
    """Steps, as (method, *arguments). A stream is an index, or None for the default or no stream."""
    rng = random.Random(seed)

    def side():
        return rng.choice([None, None, *range(SIDE_STREAMS)])

    def own():
        return rng.choice([None, *range(OWN_STREAMS), *range(OWN_STREAMS)])

    def slot():
        return rng.randrange(SLOTS)

    def library():
        return rng.choice(["torch", "cupy"])

    def value():
        return rng.randrange(1, 1000)

    def operands():
        return *rng.sample(range(SLOTS), 2), value()

    def replace(index):
        return "replace", index, rng.choice(["coaster", "coaster", "torch", "cupy"]), value(), side()

    def capture(index):
        return "capture", index, [(rng.choice(["torch", "coaster"]), *operands()) for _ in range(3)]

    weights = {
        lambda: replace(slot()): 12,
        lambda: ("their_mix", *operands(), library(), side()): 16,
        lambda: ("their_read", slot(), side()): 12,
        lambda: ("launch", *operands(), own()): 16,
        lambda: ("fill", slot(), value(), own()): 4,
        lambda: ("copy", *operands()[:2], own()): 6,
        lambda: ("read", slot(), own()): 10,
        lambda: ("download", slot(), library()): 4,
        lambda: ("add_on_host", slot(), value()): 3,
        lambda: capture(rng.randrange(GRAPHS)): 2,
        lambda: ("replay", rng.randrange(GRAPHS), side()): 8,
    }
    steps = [*map(replace, range(SLOTS)), *map(capture, range(GRAPHS))]
    steps += [make() for make in rng.choices(list(weights), list(weights.values()), k=count)]
    return steps + [("read", index, None) for index in range(SLOTS)]


def initial(value):
    return np.arange(value, value + LENGTH, dtype=np.int32)


def expected_results(steps):
    """What each step reads, by NumPy alone."""
    arrays, origins, graphs, results = {}, {}, {}, {}
    for number, step in enumerate(steps):
        match step:
            case "replace", slot, origin, value, _:
                arrays[slot], origins[slot] = initial(value), origin
            case "their_mix" | "launch", y, x, k, *_:
                mix(arrays[y], arrays[x], k)
            case "their_read" | "read" | "download", slot, _:
                results[number] = arrays[slot].copy()
            case "fill", slot, value, _:
                arrays[slot][:] = value
            case "copy", y, x, _:
                arrays[y][:] = arrays[x]
            case "add_on_host", slot, value if origins[slot] != "coaster":
                arrays[slot] += value
            case "capture", index, nodes:
                graphs[index] = [(arrays[y], arrays[x], k) for _, y, x, k in nodes]
            case "replay", index, _:
                for node in graphs[index]:
                    mix(*node)
    return results


@cache
def _cupy_streams(cupy):
    """They are never destroyed, since PyTorch uses a stream of record_stream whenever it frees the tensor."""
    return [cupy.cuda.Stream(non_blocking=True) for _ in range(SIDE_STREAMS)]


class Gpu:
    """The other libraries' streams and graphs. A side stream is known by its PyTorch object."""

    def __init__(self, backend, torch, cupy):
        self.backend = self.launch_backend = backend
        self.torch, self.cupy, self.device = torch, cupy, "cuda"
        self._cupy_streams = _cupy_streams(cupy)
        self._sides = {
            "torch": [torch.cuda.Stream() for _ in range(SIDE_STREAMS)],
            "cupy": [torch.cuda.ExternalStream(stream.ptr) for stream in self._cupy_streams],
        }

    @contextmanager
    def late(self, library, side):
        """Makes a stream current for one library, and delays it. Gives it, if it is a side stream."""
        cuda = self.torch.cuda
        stream = None if side is None else self._sides[library][side]
        if stream is not None:
            stream.wait_stream(cuda.default_stream())
        with cuda.stream(stream):
            cuda._sleep(STALL_CYCLES // 60)
        is_cupy_side = library == "cupy" and stream is not None
        with self._cupy_streams[side] if is_cupy_side else cuda.stream(stream):
            yield stream

    def delay(self, own_stream):
        with self.torch.cuda.stream(self.torch.cuda.ExternalStream(own_stream.raw)):
            self.torch.cuda._sleep(STALL_CYCLES // 60)

    def record_stream(self, tensor, stream):
        tensor.record_stream(stream)

    def join(self, stream):
        self.torch.cuda.default_stream().wait_stream(stream)

    def capture(self, nodes):
        with torch_capture(self.torch) as graph:
            stream = coaster.Stream.from_raw(self.torch.cuda.current_stream().cuda_stream, self.backend)
            for node in nodes:
                node(stream)
        return graph

    def synchronize(self):
        self.torch.cuda.synchronize()


class Cpu:
    """NumPy takes CuPy's place, and only Coaster has real streams."""

    def __init__(self, backend, launch_backend, torch):
        self.backend, self.launch_backend = backend, launch_backend
        self.torch, self.cupy, self.device = torch, np, "cpu"

    def late(self, library, side):
        return nullcontext(None if side is None else (library, side))

    def capture(self, nodes):
        return SimpleNamespace(replay=lambda: [node(None) for node in nodes])

    def _nothing(self, *arguments):
        pass

    delay = record_stream = join = synchronize = _nothing


@dataclass
class Shared:
    """One array, as each library sees it."""

    origin: str
    tensor: coaster.Tensor
    theirs: dict
    # After a hand-over on a side stream, Coaster needs no join.
    is_seen_on_any_stream: bool
    unjoined_stream: object


class Run:
    """Each kind of step is a method. One that reads returns a function, which later gives what it read."""

    def __init__(self, machine):
        self.machine, self.slots, self.graphs = machine, {}, {}
        self.mix = mixer(machine.launch_backend)
        self.streams = [coaster.Stream(machine.launch_backend) for _ in range(OWN_STREAMS)]

    def results(self, steps, synchronize_each_step):
        readers = {}
        try:
            for number, (method, *arguments) in enumerate(steps):
                try:
                    if reader := getattr(self, method)(*arguments):
                        readers[number] = reader
                except Exception as error:
                    error.add_note(f"in step {number}: {steps[number]}")
                    raise
                if synchronize_each_step:
                    self._synchronize()
        finally:
            self.machine.synchronize()
        return {number: reader() for number, reader in readers.items()}

    def _synchronize(self):
        self.machine.launch_backend.synchronize()
        self.machine.synchronize()

    def _join(self, arrays):
        for array in arrays:
            if array.unjoined_stream is not None:
                self.machine.join(array.unjoined_stream)
                array.unjoined_stream = None

    def _join_before_drop(self, arrays):
        self._join(array for array in arrays if array.origin == "cupy")

    @contextmanager
    def _their_work(self, arrays, library, side):
        self._join(arrays)
        with self.machine.late(library, side) as stream:
            yield
        for array in arrays if stream is not None else ():
            self.machine.record_stream(array.theirs["torch"], stream)
            array.unjoined_stream = stream

    def _tensor(self, slot):
        array = self.slots[slot]
        if not array.is_seen_on_any_stream:
            self._join([array])
        return array.tensor

    def _own_stream(self, index):
        if index is None:
            return None
        self.machine.delay(self.streams[index])
        return self.streams[index]

    def replace(self, slot, origin, value, side):
        machine, torch, cupy = self.machine, self.machine.torch, self.machine.cupy
        if slot in self.slots:
            self._join_before_drop([self.slots.pop(slot)])
        if origin == "coaster":
            # With no delay, so that it would overtake any work that still uses the dropped array.
            tensor = coaster.upload(initial(value), machine.backend)
        with machine.late("cupy" if origin == "cupy" else "torch", side) as stream:
            if origin == "coaster":
                array = torch.from_dlpack(tensor)
            elif origin == "torch":
                array = torch.arange(value, value + LENGTH, dtype=torch.int32, device=machine.device)
            else:
                array = cupy.arange(value, value + LENGTH, dtype=cupy.int32)
            if origin != "coaster":
                tensor = coaster.from_dlpack(array, device=machine.backend)
        if origin == "cupy":
            theirs = {"cupy": array, "torch": torch.from_dlpack(array)}
        else:
            theirs = {"torch": array, "cupy": cupy.from_dlpack(array)}
        self.slots[slot] = Shared(origin, tensor, theirs, side is not None, stream)
        if origin == "coaster" and machine.launch_backend is not machine.backend:
            # An export that may write keeps the tensor off other backends, and an import of it does not.
            self.slots[slot].tensor = coaster.from_dlpack(array, device=machine.backend)

    def their_mix(self, y, x, k, library, side):
        y, x = self.slots[y], self.slots[x]
        with self._their_work([y, x], library, side):
            mix(y.theirs[library], x.theirs[library], k)

    def their_read(self, slot, side):
        with self._their_work([self.slots[slot]], "torch", side):
            result = self.slots[slot].theirs["torch"].clone()
        return lambda: result.cpu().numpy()

    def launch(self, y, x, k, stream):
        self.mix(self._tensor(y), self._tensor(x), k, self._own_stream(stream))

    def fill(self, slot, value, stream):
        with self._tensor(slot).acquire(self.machine.launch_backend, "discard") as loan:
            loan.fill(np.int32(value), self._own_stream(stream))

    def copy(self, y, x, stream):
        y, x, backend = self._tensor(y), self._tensor(x), self.machine.launch_backend
        with y.acquire(backend) as target, x.acquire(backend, "read") as source:
            target.copy_from(source, self._own_stream(stream))

    def read(self, slot, stream):
        backend = self.machine.launch_backend
        result = coaster.Memory(4 * LENGTH, backend, zeroed=False)
        with self._tensor(slot).acquire(backend, "read") as loan:
            result.copy_from(loan, self._own_stream(stream))
        return lambda: np.frombuffer(result.read(), np.int32)

    def download(self, slot, library):
        self._join([self.slots[slot]])
        result = coaster.download(self.slots[slot].theirs[library])
        return lambda: result

    def add_on_host(self, slot, value):
        # An export that may write keeps its tensor on the device.
        if self.slots[slot].origin != "coaster":
            with self._tensor(slot).acquire("native" if self.machine.device == "cuda" else None) as loan:
                loan.array()[:] += value

    def capture(self, index, nodes):
        if index in self.graphs:
            self._join_before_drop(self.graphs.pop(index)[1])
        arrays = [self.slots[slot] for _, y, x, _ in nodes for slot in (y, x)]
        self._join(arrays)
        calls = [partial(self._node, library, self.slots[y], self.slots[x], k) for library, y, x, k in nodes]
        self.graphs[index] = self.machine.capture(calls), arrays

    def _node(self, library, y, x, k, stream):
        if library == "torch":
            mix(y.theirs["torch"], x.theirs["torch"], k)
        else:
            self.mix(y.tensor, x.tensor, k, stream)

    def replay(self, index, side):
        graph, arrays = self.graphs[index]
        with self._their_work(arrays, "torch", side):
            graph.replay()
