"""Runs PyTorch jobs on PyTorch's own allocator and on Coaster, each pair of job and allocator in a process.

A first round loads the kernels and gives the memory figures. Then both pools are emptied, and the two
processes of a job take turns at the timed rounds.
"""

import argparse
import ctypes
import importlib.util
import json
import math
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from _rows import Table, number_text

JOBS = ["generate", "train", "vision"]
BUILD = Path(os.environ.get("COASTER_BUILD_DIR", Path(__file__).resolve().parents[2] / "build"))


class PyTorchAllocator:
    def __init__(self) -> None:
        import torch

        self.cuda = torch.cuda

    def footprint(self) -> list[int]:
        stats = self.cuda.memory_stats()
        return [
            stats[key] for key in ("requested_bytes.all.peak", "reserved_bytes.all.peak", "num_device_alloc")
        ]

    def start_afresh(self) -> None:
        self.cuda.empty_cache()


class CoasterAllocator:
    def __init__(self, path: str) -> None:
        from torch.cuda import memory

        memory.change_current_allocator(memory.CUDAPluggableAllocator(path, "allocate", "release"))
        self.library = ctypes.CDLL(path)
        self.library.watch(True)

    def footprint(self) -> list[int]:
        figures = (ctypes.c_uint64 * 3)()
        self.library.footprint(figures)
        return list(figures)

    def start_afresh(self) -> None:
        self.library.watch(False)
        self.library.trim()


def serve(options: argparse.Namespace) -> None:
    """Says whether there is a GPU. Then it runs a round for each line of input, and answers in JSON."""
    import torch

    import _jobs

    print(json.dumps(torch.cuda.is_available()), flush=True)
    if not torch.cuda.is_available():
        return
    allocator = CoasterAllocator(options.library) if options.serve == "coaster" else PyTorchAllocator()
    # cuDNN's attention plans anew for each length, which would take most of the time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    random.seed(1)
    torch.manual_seed(1)
    run = _jobs.JOBS[options.jobs[0]]("cuda", options.quick)
    for number, _ in enumerate(sys.stdin):
        start = time.perf_counter()
        result = run().item()
        answer = {
            "seconds": time.perf_counter() - start,
            "result": result,
            "footprint": allocator.footprint(),
        }
        if number == 0:
            allocator.start_afresh()
        print(json.dumps(answer), flush=True)


class Worker:
    def __init__(self, job: str, allocator: str, options: argparse.Namespace) -> None:
        command = [sys.executable, __file__, job, "--serve", allocator, "--library", options.library]
        command += ["--quick"] * options.quick
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def start_round(self) -> None:
        print(file=self.process.stdin, flush=True)

    def answer(self):
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(f"a worker exited with {self.process.wait()}")
        return json.loads(line)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def print_row(table: Table, case: str, unit: str, ours: float, theirs: float, most: float) -> None:
    judged = (f"at most {number_text(most)} {unit}", "met" if ours <= most else "MISS")
    figures = f"{number_text(ours)} {unit}", "PyTorch", f"{number_text(theirs)} {unit}", "-"
    print(
        "python",
        case,
        *figures,
        number_text(theirs / ours),
        *("--" if table.quick else judged),
        sep="\t",
        flush=True,
    )


def measure(table: Table, case: str, workers: list[Worker], rounds: int) -> None:
    if not all(worker.answer() for worker in workers):
        table.unmeasured(case, "skipped: PyTorch has no CUDA device")
        return
    for worker in workers:
        worker.start_round()
    ours, theirs = (worker.answer()["footprint"] for worker in workers)
    print_row(table, f"{case}, reserved", "x peak", ours[1] / ours[0], theirs[1] / theirs[0], 1.2)
    print_row(table, f"{case}, driver allocations", "calls", ours[2], theirs[2], 500)

    milliseconds: list[list[float]] = [[], []]
    for _ in range(rounds):
        results = []
        for worker, times in zip(workers, milliseconds, strict=True):
            worker.start_round()
            answer = worker.answer()
            times.append(answer["seconds"] * 1e3)
            results.append(answer["result"])
        # The GPU's sums are not in a fixed order.
        if not math.isclose(*results, rel_tol=0.02):
            raise AssertionError(f"the results differ: {results}")
    for name, times in zip(("Coaster", "PyTorch"), milliseconds, strict=True):
        print(f"# {case} on {name}, ms for each round:", *map(number_text, times), flush=True)
    ours, theirs = map(sum, milliseconds)
    print_row(table, f"{case}, {rounds} rounds", "ms", ours, theirs, 1.03 * theirs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; the default is all")
    parser.add_argument("--quick", action="store_true", help="small sizes, and no verdicts")
    parser.add_argument("--rounds", type=int, default=4, help="timed rounds, of about half a second each")
    parser.add_argument("--library", default=str(BUILD / "bench/coaster-torch-allocator.so"))
    parser.add_argument("--serve", choices=["coaster", "pytorch"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no job is named {min(unknown)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.serve:
        serve(options)
        return 0

    table = Table(options.quick)
    if not importlib.util.find_spec("torch"):
        table.unmeasured("cuda PyTorch jobs", "skipped: PyTorch is not installed")
        return 0
    # All start at once, since importing PyTorch takes longer than a job.
    pairs = {
        job: [Worker(job, name, options) for name in ("coaster", "pytorch")] for job in options.jobs or JOBS
    }
    for job, workers in pairs.items():
        case = f"cuda PyTorch job: {job}"
        table.attempt(case, measure, case, workers, options.rounds)
        for worker in workers:
            worker.stop()
    return int(table.failed)


if __name__ == "__main__":
    sys.exit(main())
