"""The real driver, over a mock of `torch.cuda` that holds it to CUDA's rules. Kernels run in the interpreter."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
import triton
from triton.runtime.errors import OutOfResources
from triton.runtime.interpreter import InterpretedFunction

from pronk.backends.common.gpu import cache
from pronk.backends.cuda import driver
from pronk.backends.cuda.runner import CudaRunner
from pronk.backends.reference.forward import forward
from pronk.errors import DeviceError, DeviceMemoryError
from pronk.model.adapters.lora import Blend
from tests.backends.builders import feed
from tests.backends.common.gpu.cases import SMALL, batch_of, like_the_reference
from tests.backends.conformance import EXACT, SETTINGS, assert_close
from tests.backends.cpu.test_adapters import random_adapter
from tests.backends.cuda.uses import logits

_interpret = InterpretedFunction.run


class Cards:
    """Two H100s, seen as the module `torch.cuda`."""

    def __init__(self):
        self.now = SimpleNamespace(place=torch.device("cuda:0"), stream=None, graph=None)
        self.homes, self.loaded, self.options = {}, set(), []
        self.n_replays, self.most_stages, self.failure = 0, 99, None

    def is_available(self):
        return True

    def device_count(self):
        return 2

    def get_device_properties(self, index):
        sizes = {"total_memory": 80 << 30, "multi_processor_count": 132, "L2_cache_size": 50 << 20}
        return SimpleNamespace(name="H100", major=9, minor=0, **sizes)

    def mem_get_info(self, place):
        return 70 << 30, 80 << 30

    def empty_cache(self):
        assert not self.now.graph

    def device(self, place):
        return patch.object(self.now, "place", place)

    def stream(self, stream):
        return patch.object(self.now, "stream", stream)

    def Stream(self, place):
        def synchronize():
            assert not self.now.graph
            while stream.copies:
                torch.Tensor.copy_(*stream.copies.pop(0))

        stream = SimpleNamespace(place=place, copies=[], synchronize=synchronize)
        return stream

    def CUDAGraph(self):
        def begin(capture_error_mode):
            assert self.now.stream and not self.now.graph and capture_error_mode == "relaxed"
            self.now.graph = graph

        def replay():
            self.n_replays += 1
            for launch in graph.launches:
                self.run(*launch)

        graph = SimpleNamespace(launches=[], capture_begin=begin, replay=replay)
        graph.capture_end = lambda: setattr(self.now, "graph", None)
        return graph

    def zeros(self, count, dtype, device):
        assert not self.now.graph and self.now.stream.place == device
        if self.failure:
            raise self.failure
        memory = torch.zeros(count, dtype=dtype)
        self.homes[memory.data_ptr()] = self.now.stream
        return memory

    def empty(self, count, dtype, pin_memory=False):
        cards = self

        class Pinned(torch.Tensor):
            def copy_(self, source, non_blocking):
                """It arrives only when the stream is waited for."""
                assert not cards.now.graph
                cards.now.stream.copies.append((self, source.clone()))

        memory = torch.full([count], 255, dtype=dtype)
        return memory.as_subclass(Pinned) if pin_memory else memory

    def launch(self, kernel, grid, warmup, **arguments):
        assert all(grid) and max(grid[1:], default=0) < 1 << 16
        if arguments["num_stages"] > self.most_stages:
            raise OutOfResources(2, 1, "shared memory")
        self.options.append(arguments)
        key = self.now.place, kernel, repr({name: getattr(value, "dtype", value) for name, value in arguments.items()})
        if self.now.graph:
            assert key in self.loaded, "compiled during a capture"
            self.now.graph.launches.append((kernel, grid, arguments))
        else:
            self.loaded.add(key)
            self.run(kernel, grid, arguments)

    def run(self, kernel, grid, arguments):
        assert self.now.stream.place == self.now.place
        for memory in filter(torch.is_tensor, arguments.values()):
            assert self.homes[memory.data_ptr()] is self.now.stream
        with np.errstate(all="ignore"):
            _interpret(kernel, grid=grid, warmup=False, **arguments)


@contextmanager
def mocked(driver_version=13000):
    cards = Cards()
    link = SimpleNamespace(utils=SimpleNamespace(get_device_properties=lambda index: {"max_shared_mem": 227 << 10}))
    names = {name: getattr(torch, name) for name in ("device", "uint8", "from_numpy")}
    with ExitStack() as stack:
        for target, name, value in (
            (torch, "cuda", cards),
            (torch.version, "cuda", "13.0"),
            (driver, "torch", SimpleNamespace(cuda=cards, zeros=cards.zeros, empty=cards.empty, **names)),
            (driver, "_driver_version", lambda: driver_version),
            (triton.knobs.runtime, "interpret", False),
            (triton.runtime.driver, "_active", link),
            (InterpretedFunction, "run", lambda *args, **kwargs: cards.launch(*args, **kwargs)),
        ):
            stack.enter_context(patch.object(target, name, value))
        yield cards


def graphs_are_replayed_and_dropped_when_the_cache_grows():
    decoder, tokens = SMALL.build(), list(range(34))
    with mocked() as cards, patch.object(cache, "_FIRST_PAGES", 1):
        (rows,) = feed(CudaRunner(decoder, SETTINGS, index=1), [tokens], [29, 1, 1, 1, 1, 1])
    assert_close(rows, forward(decoder, tokens).logits, EXACT)
    assert cards.n_replays == 3 and all(options["launch_pdl"] for options in cards.options)


def graphs_are_dropped_when_adapters_move():
    decoder = SMALL.build()
    with mocked() as cards:
        runner, kept = CudaRunner(decoder, SETTINGS), []
        for rank in (1, 40):  # the second outgrows the buffer
            kept.append(Blend((random_adapter(decoder, rank, ["attn_v"]),), (1.0,)))
            make = lambda *_: runner  # noqa: E731
            like_the_reference(make, decoder, kept[-1:], (3 - len(kept),), [1], EXACT)
        like_the_reference(make, decoder, kept[:1], (1,), [1], EXACT)
    assert cards.n_replays == 1


def a_lesser_card_gets_fewer_stages_and_no_overlap():
    with mocked(driver_version=12020) as cards:
        cards.most_stages = 1
        like_the_reference(CudaRunner, SMALL.build(), [None], (3,), [3], EXACT)
    assert not any(options["launch_pdl"] for options in cards.options)


def failures_say_what_to_do():
    decoder = SMALL.build()
    with mocked() as cards:
        for failure, error, message in (
            (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"), DeviceMemoryError, "put fewer layers"),
            (RuntimeError("Triton Error [CUDA]: out of memory"), DeviceMemoryError, "put fewer layers"),
            (RuntimeError("CUDA error: launch failure\nadvice"), DeviceError, "use device cpu: .*launch failure$"),
        ):
            cards.failure = failure
            with pytest.raises(error, match=message):
                CudaRunner(decoder, SETTINGS)
        cards.failure, cards.most_stages = None, 0
        with pytest.raises(DeviceError, match="shared memory"):
            CudaRunner(decoder, SETTINGS).submit(batch_of([1]))
        with pytest.raises(DeviceError, match="there is no cuda:2"):
            CudaRunner(decoder, SETTINGS, index=2)
        for target, name, cause, message in (
            (cards, "Stream", "CUDA error: device is busy", "busy"),
            (cards, "get_device_properties", "Error 803: driver mismatch", "check the driver"),
            (type(triton.runtime.driver), "active", "Failed to find C compiler", "Triton needs a C compiler"),
        ):
            failing = Mock(side_effect=RuntimeError(cause))
            failing = property(failing) if name == "active" else failing
            with patch.object(target, name, failing), pytest.raises(DeviceError, match=message):
                CudaRunner(decoder, SETTINGS)


def logits_on_two_cards(path, tokens):
    with mocked() as cards:
        rows = logits(path, tokens, device_layers="cuda:0:1,cuda:1:1,cpu")
    assert {stream.place.index for stream in cards.homes.values()} == {0, 1}
    return rows
