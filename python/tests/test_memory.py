import array
import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coaster
from support import fails, memory_with, noise

LAYOUTS = {
    "dense": lambda a: a,
    "rows": lambda a: a[..., 1:5],
    "slices": lambda a: a[0, :, 1:4, 2:6],
    "three gaps": lambda a: a[::2, ::2, ::2, ::2],
    "every other": lambda a: a[1, 1, :, ::2],
    "column": lambda a: a[..., 3],
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1, :, ::-1],
    "new axes": lambda a: a[None, 1:2, :, None, :, :3],
    "scalar": lambda a: a[1, 2, 3, 4, ...],
    "empty": lambda a: a[:, :0, ::2],
}


def test_new_memory_is_zero(backend):
    memory = coaster.Memory(100, backend)
    assert (memory.size, memory.pinned, memory.readonly) == (100, False, False)
    assert memory.read() == bytes(100)


@pytest.mark.parametrize(
    "data",
    [
        b"bytes",
        bytearray(b"bytearray"),
        memoryview(b"every other")[::2],
        memoryview(b"backwards")[::-1],
        array.array("d", [1.5, 2.5]),
        ctypes.c_int32(7),
        np.float32(1.5),
        np.array(["2024-01-01", "1999-12-31"], "datetime64[s]")[::-1],
        np.array([(1, 2.5)], "i1, f8"),
    ],
    ids=lambda data: type(data).__name__,
)
def test_any_buffer_is_written(backend, data):
    expected = data.tobytes() if hasattr(data, "tobytes") else bytes(data)
    memory = coaster.Memory(64, backend)
    memory.write(data, 3)
    assert memory.read() == (bytes(3) + expected).ljust(64, b"\0")


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_moves_in_row_major_order(backend, layout):
    whole = noise((3, 4, 5, 7), np.int16)
    part = layout(whole)
    for stream in None, coaster.Stream(backend):
        memory = coaster.Memory(part.nbytes + 2, backend)
        memory.write(part, 2, stream)
        assert memory.read(2) == part.tobytes()
    target, expected = np.zeros_like(whole), np.zeros_like(whole)
    layout(expected)[...] = part
    memory.read_into(layout(target), 2)
    assert_array_equal(target, expected)


def test_broadcast_and_overlapping_sources(backend):
    for source in np.broadcast_to(noise(5), (3, 5)), np.lib.stride_tricks.sliding_window_view(noise(9), 4):
        assert memory_with(source, backend).read() == source.tobytes()


def test_random_layouts(native):
    rng = np.random.default_rng(7)
    for _ in range(500):
        whole = noise(rng.integers(1, 7, rng.integers(1, 5)), rng.choice(["u1", "f4", "c16"]))
        index = tuple(slice(rng.integers(n), None, rng.choice([1, 1, 2, 3, -1])) for n in whole.shape)
        axes = rng.permutation(whole.ndim) if rng.random() < 0.2 else range(whole.ndim)
        part = whole[index].transpose(axes)
        memory = memory_with(part, native)
        assert memory.read() == part.tobytes(), (part.shape, part.strides)
        original = whole.copy()
        part[...] = 0
        memory.read_into(part)
        assert_array_equal(whole, original)


def test_bad_transfers_change_nothing(backend):
    memory = memory_with(noise(16), backend)
    out = np.zeros(17, np.uint8)
    for data in out, out[::-1], np.zeros(34, np.uint8)[::2]:
        with fails("OUT_OF_RANGE"):
            memory.write(data)
        with fails("OUT_OF_RANGE"):
            memory.read_into(data)
        assert not data.any()
    with fails("OUT_OF_RANGE"):
        memory.read(0, 1 << 60)
    with fails("INVALID_ARGUMENT", "-1"):
        memory.write(b"x", -1)
    with pytest.raises(TypeError):
        memory.write("text")
    with pytest.raises(BufferError):
        memory.read_into(b"immutable")
    with pytest.raises(TypeError, match="Python objects"):
        memory.read_into(np.array([None, None]))
    assert memory.read() == noise(16).tobytes()


def test_views_fills_and_copies(backend, native):
    memory, stream = coaster.Memory(16, backend), coaster.Stream(backend)
    memory.fill(np.uint16(0x0102), stream)
    memory.view(4, 6).fill(b"abc")
    memory.view(12).copy_from(memory_with(np.frombuffer(b"xyz", np.uint8), native), stream)
    assert memory.read() == b"\2\1\2\1abcabc\2\1xyz\1"
    with fails("OUT_OF_RANGE"):
        memory.view(17)
    with fails("INVALID_ARGUMENT"):
        memory.fill(b"abc")


def test_a_region_is_copied(backend):
    source, expected = noise((4, 5, 6)), np.zeros((3, 4, 8), np.uint8)
    expected[1:3, :3, 4:] = source[2:, 1:4, :4]
    target = coaster.Memory(expected.nbytes, backend)
    region = coaster.Region((4, 3, 2), dst_offset=36, dst_pitch=(8, 32), src_offset=66, src_pitch=(6, 30))
    target.copy_region_from(memory_with(source, backend), region)
    assert target.read() == expected.tobytes()


def test_batches(backend):
    first, second = coaster.Memory(4, backend), coaster.Memory(4, backend)
    coaster.write_batch([(first, 0, b"abcd"), (second, 1, b"ef"), (first, 3, b"g")])
    with fails("OUT_OF_RANGE"):
        coaster.write_batch([(first, 0, b"no"), (second, 3, b"no")])
    parts = bytearray(4), bytearray(3)
    coaster.read_batch([(first, 0, parts[0]), (second, 1, parts[1])])
    assert parts == (b"abcg", b"ef\0")
    parts[0].clear()  # Would raise if the batch still held the buffer.


def test_files(backend, tmp_path):
    with open(tmp_path / "data", "w+b") as file:
        file.write(b"buffered")
        memory_with(noise(1000), backend).save(file, 8)
        loaded = coaster.Memory(1004, backend)
        loaded.load(file.fileno(), 4)
        assert loaded.read() == b"ered" + noise(1000).tobytes()
        with fails("IO"):
            loaded.load(file, 5)


def test_pinned_memory_is_an_array(backend):
    pinned, stream = coaster.Memory(24, backend, pinned=True), coaster.Stream(backend)
    pinned.copy_from(memory_with(noise((2, 3), np.float32), backend), stream)
    values = pinned.array(np.float32, (2, 3))
    assert_array_equal(values, noise((2, 3)))
    values[...] = 0
    assert pinned.read() == bytes(24)
    assert coaster.Memory(0, backend, pinned=True).array().shape == (0,)


def test_device_memory_is_not_an_array(device):
    memory = coaster.Memory(8, device)
    with fails("WRONG_BACKEND"):
        memory.buffer()
    assert memory.raw() != 0


def test_a_buffer_is_used_in_place(backend):
    host = np.zeros(1 << 20, np.uint8)
    with coaster.Memory.from_buffer(host) as adopted, coaster.Stream(backend) as stream:
        assert adopted.raw() == host.ctypes.data
        adopted.copy_from(memory_with(noise(host.size), backend), stream)
    assert_array_equal(host, noise(host.size))


def test_an_immutable_buffer_stays_so():
    adopted = coaster.Memory.from_buffer(b"abc")
    assert adopted.readonly
    assert adopted.buffer().readonly
    assert adopted.read() == b"abc"
    with fails("READ_ONLY"):
        adopted.write(b"x")


def test_events(backend):
    memory, stream = coaster.Memory(1 << 20, backend), coaster.Stream(backend)
    start = stream.record()
    memory.fill(b"x", stream)
    end = stream.record()
    end.synchronize()
    assert start.done
    assert end.done
    assert end.seconds_since(start) >= 0


def test_a_stream_is_borrowed_by_address(device):
    owner = coaster.Stream(device)
    borrowed = coaster.Stream.from_raw(owner.raw, device)
    assert borrowed.raw == owner.raw
    memory = coaster.Memory(4, device)
    memory.fill(b"x", borrowed)
    assert memory.read() == b"xxxx"
    borrowed.close()


@pytest.mark.parametrize(
    ("mistake", "says"),
    [
        (lambda memory: memory.write(b"x", stream=5), "Stream.from_raw.*not int"),
        (lambda memory: memory.copy_from(coaster.Tensor(1)), "Tensor.acquire.*not coaster.Tensor"),
        (lambda memory: memory.copy_from(noise(4)), "from_buffer.*not numpy.ndarray"),
        (lambda memory: memory.fill(0), "np.int32.*not int"),
        (lambda memory: memory.fill(np.array([None])), "Python objects"),
        (lambda memory: memory.load("weights.bin"), "open file.*not str"),
        (lambda _: coaster.upload([1, 2]), "NumPy array.*not list"),
        (lambda _: coaster.from_dlpack(noise(4), stream=5), "coaster.Stream"),
        (lambda _: coaster.Backend(devices=[0]), "coaster.devices"),
        (lambda _: coaster.Tensor((2, 2))[0, 1], "first axis.*not tuple"),
    ],
)
def test_a_wrong_type_is_named_with_its_remedy(native, mistake, says):
    with pytest.raises(TypeError, match=says):
        mistake(coaster.Memory(16, native))


def test_an_array_takes_coasters_own_types(native):
    assert coaster.Memory(8, native).array(coaster.DType.INT16).tolist() == [0] * 4
