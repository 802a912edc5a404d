"""Backend.on_shortage, and the advice to keep a tensor."""

import gc
import sys
import threading
import weakref

import pytest

import coaster
from support import fails

BLOCK = 1 << 20


@pytest.fixture
def small(backend):
    """Has room for four blocks."""
    return coaster.Backend(devices=[backend.device], memory_limit=4 * BLOCK)


def test_a_callback_can_make_room(small):
    cache, needs = [coaster.Memory(4 * BLOCK, small)], []

    def release(needed):
        needs.append(needed)
        cache.clear()

    small.on_shortage(release)
    assert coaster.Memory(BLOCK, small).read() == bytes(BLOCK)
    assert needs == [BLOCK]


def test_a_callback_runs_on_the_thread_that_is_short(small):
    cache, threads = coaster.Memory(4 * BLOCK, small), []
    small.on_shortage(lambda _: (threads.append(threading.current_thread()), cache.close()))
    thread = threading.Thread(target=coaster.Memory, args=(BLOCK, small))
    thread.start()
    thread.join()
    assert threads == [thread]


def test_a_callback_can_be_replaced_or_removed(small):
    first, second = [], []
    with coaster.Memory(4 * BLOCK, small):
        for callback in first.append, second.append, None:
            small.on_shortage(callback)
            with fails("OUT_OF_MEMORY"):
                coaster.Memory(BLOCK, small)
    assert first == second == [BLOCK]


def test_an_exception_in_a_callback_is_reported_and_the_request_goes_on(small, monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reported.append(report.exc_type))
    tensor = coaster.Tensor(4 * BLOCK, "uint8", small)
    tensor.acquire().close()
    small.on_shortage(lambda needed: needed / 0)
    assert coaster.Memory(BLOCK, small).size == BLOCK
    assert reported == [ZeroDivisionError]


def test_a_callback_that_refers_to_its_backend_goes_with_it(backend):
    watched = coaster.Backend(devices=[backend.device], memory_limit=BLOCK)
    same_pool, calls = watched.select(0), []
    watched.on_shortage(lambda _, itself=watched: calls.append(itself))
    reference = weakref.ref(watched)
    del watched
    gc.collect()
    assert reference() is None
    with coaster.Memory(BLOCK, same_pool), fails("OUT_OF_MEMORY"):
        coaster.Memory(BLOCK, same_pool)
    assert not calls


def test_a_callback_must_be_callable(native):
    with pytest.raises(TypeError, match="a callable or None"):
        native.on_shortage("empty_cache")


@pytest.mark.parametrize("advice", ["keep", "KEEP", coaster.Advice.KEEP], ids=repr)
def test_a_kept_tensor_outlasts_newer_ones(small, advice):
    kept, *others = tensors = [coaster.Tensor(BLOCK, "uint8", small) for _ in range(8)]
    kept.advise(advice)
    for tensor in tensors + others[::-1]:
        tensor.acquire().close()
    small.synchronize()
    before = small.stats()
    kept.acquire().close()
    assert before.evicted_bytes > 0
    assert small.stats().bytes_in == before.bytes_in
