"""Transfers from Python, beside NumPy, PyTorch and CuPy. Every timed call has finished when it returns."""

import argparse
import importlib
import sys
from functools import cache
from types import ModuleType

import numpy as np

import coaster
from _rows import GIB, KIB, MIB, Table, Way, size_text


@cache
def optional(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def has_device(framework: str) -> bool:
    return any(str(device.framework) == framework for device in coaster.devices())


@cache
def cuda_torch() -> ModuleType | None:
    torch = optional("torch") if has_device("cuda") else None
    return torch if torch and torch.cuda.is_available() else None


def torch_round_trip(table: Table, data: np.ndarray) -> None:
    """The two one-liners of docs/python.md, against PyTorch's own."""
    torch, size = cuda_torch(), size_text(data.nbytes)
    large = data.nbytes >= 256 * MIB
    # These make the first calls find empty pools.
    coaster.get_backend("cuda").trim()
    coaster.get_backend("native").trim()
    torch.cuda.empty_cache()
    reference = torch.from_numpy(data).cuda()

    def upload_way(name, run):
        def checked(result):
            # Comparing on the GPU spares a slow download.
            return data if result.is_cuda and torch.equal(result, reference) else None

        return Way(name, lambda: (run(), torch.cuda.synchronize())[0], checked)

    ways = [
        upload_way("Coaster", lambda: torch.from_dlpack(coaster.upload(data, "cuda"))),
        upload_way("pin_memory, cuda", lambda: torch.from_numpy(data).pin_memory().cuda(non_blocking=True)),
        upload_way("Tensor.cuda", lambda: torch.from_numpy(data).cuda()),
    ]
    table.compare(f"cuda NumPy to torch {size}", data, ways, 2 * large, first_call=large)
    ways = [
        Way("Coaster", lambda: coaster.download(reference)),
        Way("Tensor.cpu", lambda: reference.cpu().numpy()),
    ]
    table.compare(f"cuda torch to NumPy {size}", data, ways, 10 * large, first_call=large)
    ways = [
        Way("Coaster", lambda: coaster.download(reference, pinned=True)),
        Way(
            "copy_ to pinned",
            lambda: torch.empty_like(reference, device="cpu", pin_memory=True).copy_(reference).numpy(),
        ),
    ]
    table.compare(f"cuda torch to pinned NumPy {size}", data, ways)


def peers(backend: coaster.Backend, data: np.ndarray) -> tuple[list[Way], list[Way]]:
    """Uploads into and downloads from buffers that exist already."""
    if backend.device.type is not coaster.DeviceType.GPU or not cuda_torch():
        buffer, out = np.zeros_like(data), np.zeros_like(data)
        up = Way("numpy.copyto", lambda: np.copyto(buffer, data), lambda _: buffer)
        return [up], [Way("numpy.copyto", lambda: np.copyto(out, buffer), lambda _: out)]
    torch, cupy = cuda_torch(), optional("cupy")
    source, target = torch.from_numpy(data), torch.from_numpy(np.zeros_like(data))
    tensor = torch.zeros_like(source, device="cuda")
    ups = [Way("Tensor.copy_", lambda: tensor.copy_(source), lambda _: tensor.cpu().numpy())]
    downs = [Way("Tensor.copy_", lambda: target.copy_(tensor), lambda _: target.numpy())]
    if cupy and backend.framework is coaster.Framework.CUDA:
        array, out, stream = cupy.empty(data.shape, data.dtype), np.zeros_like(data), cupy.cuda.Stream.null
        ups.append(Way("cupy set", lambda: (array.set(data), stream.synchronize()), lambda _: array.get()))
        downs.append(Way("cupy get", lambda: array.get(out=out)))
    return ups, downs


def existing_buffers(table: Table, backend: coaster.Backend, data: np.ndarray) -> None:
    memory, out = coaster.Memory(data.nbytes, backend), np.zeros_like(data)
    ups, downs = peers(backend, data)
    up = Way("Coaster", lambda: memory.write(data), lambda _: np.frombuffer(memory.read(), data.dtype))
    down = Way("Coaster", lambda: memory.read_into(out), lambda _: out)
    table.compare(f"{backend.framework} up {size_text(data.nbytes)}", data, [up, *ups])
    table.compare(f"{backend.framework} down {size_text(data.nbytes)}", data, [down, *downs])


def new_arrays(table: Table, backend: coaster.Backend, data: np.ndarray) -> None:
    size, peer = size_text(data.nbytes), Way("ndarray.copy", data.copy)
    large = data.nbytes >= 256 * MIB
    backend.trim()
    up = Way("Coaster", lambda: coaster.upload(data, backend))
    table.compare(f"{backend.framework} upload {size}", data, [up, peer], first_call=large)
    tensor = coaster.upload(data, backend)
    coaster.get_backend("native").trim()
    down = Way("Coaster", lambda: coaster.download(tensor))
    table.compare(f"{backend.framework} download {size}", data, [down, peer], first_call=large)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes; checks bytes and judges no speed")
    table = Table(parser.parse_args().quick)
    sizes = [4, 4 * KIB, 64 * KIB, MIB] + ([] if table.quick else [16 * MIB, 256 * MIB])
    torch_sizes = [*sizes, GIB] if cuda_torch() and not table.quick else sizes
    words = np.random.default_rng(1).integers(-(1 << 31), 1 << 31, torch_sizes[-1] // 4, np.int32)
    print(f"# Python {sys.version.split()[0]}, NumPy {np.__version__}, Coaster {coaster.__version__}")

    if cuda_torch():
        for size in torch_sizes:
            table.attempt(f"cuda torch {size_text(size)}", torch_round_trip, words[: size // 4])
    else:
        table.unmeasured("cuda torch", "skipped: needs a CUDA device and PyTorch")
    for framework in "cuda", "opencl", "native":
        if not has_device(framework):
            table.unmeasured(framework, "skipped: no device")
            continue
        backend = coaster.get_backend(framework)
        measures = [existing_buffers] + (
            [] if backend.device.type is coaster.DeviceType.GPU else [new_arrays]
        )
        for measure in measures:
            for size in sizes:
                table.attempt(f"{framework} {size_text(size)}", measure, backend, words[: size // 4])
    return int(table.failed)


if __name__ == "__main__":
    sys.exit(main())
