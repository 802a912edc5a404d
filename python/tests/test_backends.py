import pickle
import re
from importlib.metadata import version

import pytest

import coaster
from support import REPOSITORY, fails


def header_constants():
    header = re.sub(r"/\*.*?\*/|//[^\n]*", "", (REPOSITORY / "include/coaster.h").read_text(), flags=re.S)
    constants = {name: int(text, 0) for name, text in re.findall(r"#define (CO_\w+) (\d\w*)", header)}
    for body in re.findall(r"enum[^{;]*\{(.*?)\}", header, flags=re.S):
        value = -1
        for name, text in re.findall(r"(CO_\w+)(?: = (\w+))?", body):
            constants[name] = value = int(text, 0) if text else value + 1
    return constants


def test_constants_match_the_header():
    ours = {f"CO_ERR_{status.name}" if status else "CO_OK": status for status in coaster.Status}
    ours |= {f"CO_DEVICE_{member.name}": member for member in coaster.DeviceType}
    ours |= {f"CO_ADVICE_{member.name}": member for member in coaster.Advice}
    for enum in coaster.Framework, coaster.Access, coaster.Language:
        ours |= {f"CO_{member.name}": member for member in enum}
    for dtype in coaster.DType:
        ours["CO_" + re.sub(r"(?<=U)INT|(?<=I)NT|LOAT|OMPLEX|FN$", "", dtype.name)] = dtype
    theirs = header_constants()
    assert ours == {name: theirs.get(name) for name in ours}


def test_the_package_has_the_version_of_its_library():
    assert coaster.__version__ == version("coaster")


def test_a_backend_holds_listed_devices(backend):
    assert backend.device in coaster.devices(backend.framework)
    assert backend.device in coaster.devices()
    assert backend.device.name in repr(backend)
    assert backend.device.memory_bytes >= backend.device.max_alloc_bytes > 0
    assert coaster.Backend(devices=[backend.device]).devices == (backend.device,)
    same_platform = coaster.Backend(backend.framework, platforms=[backend.device.platform])
    assert backend.device in same_platform.devices


def test_a_selected_backend_shares_the_pool(backend):
    with coaster.Memory(1000, backend.select(0)):
        assert backend.stats().live_bytes == 1000
    with fails("OUT_OF_RANGE"):
        backend.select(len(backend.devices))


def test_every_name_for_a_device_gives_one_shared_backend(backend):
    shared = coaster.get_backend(backend.device)
    assert shared is not backend
    for name in backend.framework, str(backend.framework), backend.framework.name:
        assert coaster.get_backend(name) is shared


def test_bad_configurations_are_named(native):
    with fails("INVALID_ARGUMENT", "'metal' is not one of auto, native, opencl, cuda"):
        coaster.Backend("metal")
    with fails("CONFLICTING_CONFIG"):
        coaster.Backend(devices=[native.device], device_type="CPU")
    with fails("UNAVAILABLE"):
        coaster.Backend("native", device_type="gpu")


def test_a_limit_raises_an_error_that_can_cross_processes(backend):
    limited = coaster.Backend(backend.framework, memory_limit=8 << 20)
    with pytest.raises(coaster.Error, match=r"^OUT_OF_MEMORY: .") as caught:
        coaster.Memory(9 << 20, limited)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.status, copy.message) == (coaster.Status.OUT_OF_MEMORY, caught.value.message)


def test_statistics_and_a_long_report(backend):
    labels = [f'"né" {index:0100}' for index in range(100)]
    memories = [coaster.Memory(10, backend) for _ in labels]
    for memory, label in zip(memories, labels, strict=True):
        memory.set_label(label)
    memories[0].write(b"abc")
    stats, report = backend.stats(), backend.report()
    assert (stats.live_count, stats.live_bytes, stats.bytes_in) == (100, 1000, 3)
    assert report["stats"] == stats._asdict()
    assert sorted(entry["label"] for entry in report["allocations"]) == labels


def test_trim_returns_idle_memory(backend):
    with coaster.Memory(4 << 20, backend) as memory:
        memory.write(b"x")
    backend.synchronize()
    backend.trim()
    assert backend.stats().reserved_bytes == 0
