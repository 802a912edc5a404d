"""Files, arrays and copies whose meaning differs from their bytes: the true contents, or an error."""

import bz2
import codecs
import copy
import ctypes
import gzip
import io
import lzma
import pickle
import tempfile
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coaster
from support import NativeFunction, Unversioned, fails, memory_with, noise

DATA = noise(3000)
BYTES = DATA.tobytes()

# ---- Files ----


@pytest.mark.parametrize("module", [gzip, bz2, lzma], ids=lambda module: module.__name__)
def test_a_compressed_file_holds_the_true_contents(backend, module, tmp_path):
    with module.open(tmp_path / "data", "wb") as file:
        file.write(b"head")
        memory_with(DATA, backend).save(file, 4)
    assert module.decompress((tmp_path / "data").read_bytes()) == b"head" + BYTES
    memory = coaster.Memory(DATA.size, backend)
    with module.open(tmp_path / "data") as file:
        assert file.read(2) == b"he"
        memory.load(file, 4)
        with fails("IO", "2999 of 3000"):
            coaster.Memory(DATA.size, backend).load(file, 5)
        assert file.read(2) == b"ad"
    assert memory.read() == BYTES


class Inverting(io.FileIO):
    """Stores each byte inverted, and moves few at a time."""

    TABLE = bytes(range(255, -1, -1))

    def read(self, size=-1):
        return super().read(min(size, 1000)).translate(self.TABLE)

    def readinto(self, buffer):
        chunk = self.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def write(self, data):
        return super().write(bytes(data[:1000]).translate(self.TABLE))


FILES = {
    "buffered": lambda path: open(path, "w+b"),  # noqa: SIM115
    "raw": lambda path: io.FileIO(path, "w+"),
    "in memory": lambda path: io.BytesIO(),
    "named": lambda path: tempfile.NamedTemporaryFile(dir=path.parent),  # noqa: SIM115
    "spooled": lambda path: tempfile.SpooledTemporaryFile(dir=path.parent),  # noqa: SIM115
    "rolled over": lambda path: tempfile.SpooledTemporaryFile(8, dir=path.parent),  # noqa: SIM115
    "subclass": lambda path: Inverting(path, "w+"),
    "buffered subclass": lambda path: io.BufferedRandom(Inverting(path, "w+")),
}


@pytest.mark.parametrize("open_file", FILES.values(), ids=FILES)
def test_a_file_agrees_with_its_own_methods(native, open_file, tmp_path):
    with open_file(tmp_path / "data") as file:
        file.write(b"not flushed")
        memory = coaster.Memory(7, native)
        memory.load(file, 4)
        assert (memory.read(), file.tell()) == (b"flushed", 11)
        file.seek(0)
        assert file.read(3) == b"not"
        memory_with(DATA, native).save(file, 4)
        assert file.read(5) == b" " + BYTES[:4]
        memory = coaster.Memory(DATA.size, native)
        memory.load(file, 4)
        assert memory.read() == BYTES


def test_a_member_of_an_archive_is_loaded(native, tmp_path):
    memory = coaster.Memory(DATA.size, native)
    with zipfile.ZipFile(tmp_path / "data", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("member", BYTES)
        with archive.open("member") as file:
            memory.load(file)
    assert memory.read() == BYTES


TEXT_FILES = {
    "text": lambda path: open(path, "w+"),  # noqa: SIM115
    "in memory": lambda path: io.StringIO(),
    "named": lambda path: tempfile.NamedTemporaryFile("w+", dir=path.parent),  # noqa: SIM115
    "spooled": lambda path: tempfile.SpooledTemporaryFile(mode="w+", dir=path.parent),  # noqa: SIM115
    "codec": lambda path: codecs.StreamReaderWriter(io.BytesIO(), *codecs.lookup("utf-8")[2:]),
}


@pytest.mark.parametrize("open_file", TEXT_FILES.values(), ids=TEXT_FILES)
def test_a_text_file_is_refused(native, open_file, tmp_path):
    memory = coaster.Memory(4, native)
    with open_file(tmp_path / "data") as file:
        file.write("text")
        for transfer in memory.load, memory.save:
            with pytest.raises(TypeError):
                transfer(file)
        file.seek(0)
        assert (file.read(), memory.read()) == ("text", bytes(4))


def test_a_wrapper_in_append_mode_is_refused(native, tmp_path):
    with Inverting(tmp_path / "data", "a") as file, fails("IO", "append"):
        memory_with(DATA, native).save(file)


# ---- Copies ----


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_independent(backend, duplicate):
    tensor, memory = coaster.upload(DATA, backend), memory_with(DATA, backend)
    with tensor.acquire() as loan:
        copies = duplicate(memory), duplicate(loan), duplicate(tensor)
        loan.fill(b"\0")
    memory.fill(b"\0")
    assert [copied.backend for copied in copies] == [backend] * 3
    assert copies[0].read() == copies[1].read() == copies[2].numpy().tobytes() == BYTES


def test_what_has_no_copy_says_so(native):
    stream = coaster.Stream(native)
    for unique in native, stream, stream.record():
        for duplicate in copy.copy, copy.deepcopy:
            with pytest.raises(TypeError, match=type(unique).__name__):
                duplicate(unique)


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_no_handle_is_pickled(native, protocol):
    stream, tensor = coaster.Stream(native), coaster.Tensor(1)
    kernel = coaster.Kernel.from_function(NativeFunction(lambda *_: None), native)
    for owner in native, stream, stream.record(), tensor, tensor.acquire(), coaster.Memory(1, native), kernel:
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(owner, protocol)


# ---- Arrays ----

CALLS = {
    "write": lambda memory, data: memory.write(data),
    "read_into": lambda memory, data: memory.read_into(data),
    "write_batch": lambda memory, data: coaster.write_batch([(memory, 0, data)]),
    "read_batch": lambda memory, data: coaster.read_batch([(memory, 0, data)]),
    "fill": lambda memory, data: memory.fill(data),
    "from_buffer": lambda memory, data: coaster.Memory.from_buffer(data),
    "upload": lambda memory, data: coaster.upload(data, "native"),
}
NOT_BYTES = {
    "masked": lambda: np.ma.array([1, 2], mask=[False, True]),
    "masked scalar": lambda: np.ma.array(1, mask=True),
    "objects": lambda: np.array([None, None]),
    "objects in a subclass": lambda: np.array([None, None]).view(np.recarray),
    "objects in a field": lambda: np.zeros(2, "i8, O"),
    "objects in a memoryview": lambda: memoryview(np.array([None, None])),
    "objects in ctypes": lambda: (ctypes.py_object * 2)(None, None),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("make", NOT_BYTES.values(), ids=NOT_BYTES)
def test_what_is_more_than_bytes_is_refused(native, call, make):
    memory = coaster.Memory(32, native)
    with pytest.raises(TypeError, match=r"more than its bytes|Python objects"):
        call(memory, make())
    assert memory.read() == bytes(32)


@pytest.mark.parametrize("call", [coaster.from_dlpack, coaster.download])
def test_a_masked_array_is_not_imported(call):
    with pytest.raises(TypeError, match="MaskedArray"):
        call(NOT_BYTES["masked"]())


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("subclass", [np.matrix, np.recarray, np.memmap])
def test_other_subclasses_are_plain(native, subclass):
    expected = noise((3, 4), np.int64)
    for array in expected.view(subclass), expected.T.copy().view(subclass).T:
        assert_array_equal(coaster.upload(array, native).numpy(), expected, strict=True)
        assert_array_equal(coaster.download(array), expected, strict=True)
        out = np.zeros_like(array)
        memory_with(array, native).read_into(out)
        assert_array_equal(np.asarray(out), expected)


@pytest.mark.parametrize("dtype", ["datetime64[s]", "timedelta64[s]", [("One", "i8")], "S8"], ids=str)
def test_a_type_that_tensors_lack_moves_only_as_bytes(native, dtype):
    array = np.arange(4).view(dtype)
    assert memory_with(array, native).read() == array.tobytes()
    with fails("INVALID_ARGUMENT"):
        coaster.upload(array, native)
    with pytest.raises(BufferError):
        coaster.from_dlpack(array)


def test_a_field_name_is_not_taken_for_objects(native):
    assert memory_with(memoryview(np.zeros(1, [("One", "i8")])), native).read() == bytes(8)


def test_swapped_bytes_never_become_other_values(native):
    array = np.arange(4, dtype=">i4")
    for data in array, memoryview(array), (ctypes.c_int32.__ctype_be__ * 4)(0, 1, 2, 3):
        assert coaster.upload(data, native).numpy().tolist() == [0, 1, 2, 3]
    with pytest.raises(BufferError):
        coaster.from_dlpack(array)


def test_a_boolean_is_not_a_row():
    with pytest.raises(TypeError, match="not bool"):
        coaster.Tensor(2)[True]


def computed_tensor(torch):
    class Doubled(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            raise NotImplementedError

    return torch.Tensor._make_subclass(Doubled, torch.ones(2))


TORCH_TENSORS = {
    "conj": lambda torch: torch.tensor([1 + 2j]).conj(),
    "neg": lambda torch: torch.tensor([1 + 2j]).conj().imag,
    "quantized": lambda torch: torch.quantize_per_tensor(torch.ones(2), 0.5, 3, torch.quint8),
    "sparse": lambda torch: torch.ones(2).to_sparse(),
    "nested": lambda torch: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "requires_grad": lambda torch: torch.ones(2, requires_grad=True),
    "meta": lambda torch: torch.ones(2, device="meta"),
    "computed": computed_tensor,
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("make", TORCH_TENSORS.values(), ids=TORCH_TENSORS)
def test_a_torch_tensor_that_is_more_than_bytes_is_refused(torch, native, make):
    theirs = make(torch)
    for call in coaster.from_dlpack, coaster.download:
        with pytest.raises((BufferError, RuntimeError, ValueError)):
            call(theirs)
    for call in CALLS.values():
        with pytest.raises(TypeError):
            call(coaster.Memory(16, native), theirs)


def test_a_torch_parameter_is_plain(torch):
    assert coaster.download(torch.nn.Parameter(torch.ones(2), requires_grad=False)).tolist() == [1, 1]


def test_an_immutable_librarys_unversioned_capsule_is_read_only():
    immutable = type("Array", (Unversioned,), {"__module__": "jaxlib._jax"})
    assert not coaster.from_dlpack(Unversioned(noise(4))).readonly
    with fails("READ_ONLY"):
        coaster.from_dlpack(immutable(noise(4))).acquire(access="read_write")


def test_a_jax_array_is_read_only(jax):
    tensor = coaster.from_dlpack(jax.numpy.arange(4))
    assert tensor.readonly
    assert tensor.numpy().tolist() == [0, 1, 2, 3]
