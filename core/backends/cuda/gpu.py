"""The GPU that kernels are launched on, or Triton's interpreter in its place."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class Gpu:
    dtype, processors, generation, shared_bytes = torch.float16, 4, 8, 2**20  # the interpreter has no bfloat16

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_real = device, device.type == "cuda"
        if self.is_real:
            facts: Any = torch.cuda.get_device_properties(device)
            self.dtype, self.processors, self.generation = torch.bfloat16, facts.multi_processor_count, facts.major
            self.shared_bytes = facts.shared_memory_per_block_optin
        self.overlaps = self._only_compile = False

    @property
    def copies_tiles(self) -> bool:
        """Hopper has an engine that brings a matrix's tile into shared memory."""
        return self.generation == 9

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """While it `overlaps`, a kernel starts before the one ahead of it ends. So each has to call `take_turn`."""
        early = self.generation >= 9 and not triton.knobs.runtime.interpret
        kernel.run(
            *arguments,
            grid=grid,
            warmup=self._only_compile,
            EARLY=early,
            launch_pdl=early and self.overlaps,
            **constants,
        )

    @contextmanager
    def compiling(self, threads: int) -> Iterator[None]:
        """Within this, a launch runs nothing. Its kernel is compiled, side by side with the others."""
        self._only_compile = True
        with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool):
            yield
        self._only_compile = False

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def upload(self, array: np.ndarray, to: torch.Tensor | None = None) -> torch.Tensor:
        """Waits for nothing, and the array may change at once: torch keeps the pinned copy until it has been read."""
        source = torch.from_numpy(array)
        to = torch.empty_like(source, device=self.device) if to is None else to
        return to.copy_(source.pin_memory() if self.is_real else source, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> Callable[[], np.ndarray]:
        """The result waits for the work launched so far, and for nothing that is launched later."""
        if not self.is_real:
            return tensor.numpy
        copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

        def wait() -> np.ndarray:
            copied.synchronize()
            return copy.numpy()

        return wait


@triton.jit
def let_next_start(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def take_turn(EARLY: tl.constexpr) -> None:
    """Waits for all earlier kernels. Before this, a kernel writes nothing, and reads nothing that another writes."""
    if EARLY:
        gdc_wait()
