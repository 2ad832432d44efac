"""The vision tower: transformers' modules over Heddle's matmuls, cut into pieces between which an encoding can pause.

The pieces are the same wherever it pauses, so no bit of an image's rows depends on what else the worker is doing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn import functional
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from heddle.core.backends.base import Matrix
from heddle.core.backends.transformers.products import Kernels, SharedProducts
from heddle.core.config import WorkerConfig
from heddle.core.errors import StartError, one_line
from heddle.core.models.hf_config import read_hf_config
from heddle.core.vision import loading, pixels
from heddle.core.vision.families import VISION_FAMILIES
from heddle.core.vision.families.base import Inputs

if TYPE_CHECKING:
    from heddle.core.backends.cuda.eager import EagerKernels

PIECE_ROWS = 1024  # of a matmul
PIECE_SCORES = 2**24  # of attention
GPU_PIECE_SCORES = 2**28  # fewer would leave most of a GPU idle, and its fused kernels store none
_ATTENTION = "heddle_tower"

_pause: ContextVar[Callable[[], None]] = ContextVar("pause")  # each greenlet has its own


class _PausingProducts(SharedProducts):
    def multiply(self, x: torch.Tensor, matrix: Matrix, choices: torch.Tensor | None = None) -> torch.Tensor:
        pieces = []
        for rows in x.split(PIECE_ROWS):
            pieces.append(self.kernels.multiply(rows, matrix, None).to(x.dtype))
            _pause.get()()
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """The heads are [image, head, row, dim], and the result is [image, row, head, dim]."""
    images, heads, rows, _ = query.shape
    out = query.new_empty(images, rows, heads, value.shape[-1])
    step = max(1, (GPU_PIECE_SCORES if query.is_cuda else PIECE_SCORES) // (images * heads * rows))
    for piece in (slice(first, first + step) for first in range(0, rows, step)):
        mask = None if attention_mask is None else attention_mask.expand(-1, -1, rows, -1)[:, :, piece]
        out[:, piece] = functional.scaled_dot_product_attention(
            query[:, :, piece], key, value, mask, scale=options.get("scaling"), enable_gqa=True
        ).transpose(1, 2)
        _pause.get()()
    return out, None


transformers.AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, sdpa_mask)


class VisionTower:
    def __init__(self, worker_config: WorkerConfig, device: torch.device) -> None:
        folder = Path(worker_config.folder)
        hf_config = read_hf_config(folder)
        self._family = VISION_FAMILIES[hf_config.model_type]
        self._processor = loading.load_processor(folder)
        self._threads = worker_config.threads  # the host's other ranks sleep meanwhile
        runs_triton = device.type == "cuda" or worker_config.backend == "triton"
        self._kernels = _triton_kernels(device) if runs_triton else _cpu_kernels(self._threads)
        self._model = loading.load_tower(worker_config, hf_config, _PausingProducts(self._kernels))
        for module in self._model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                module.config._attn_implementation = _ATTENTION
        if runs_triton:
            self._warm_up(worker_config.model.vocab_size)

    def _warm_up(self, vocab_size: int) -> None:
        """So that no stream waits while Triton compiles a kernel, or while CUDA loads a library."""
        cast("EagerKernels", self._kernels).compile(self._threads, vocab_size)
        inputs = dict(self._processor(images=Image.new("RGB", (32, 32)), return_tensors="pt"))
        try:
            with self.running():
                self.encode(inputs, lambda: None)
        except RuntimeError as error:
            failure = f"The vision tower fails on the GPU ({one_line(error)[:200]})"
            raise StartError(f"{failure}: use --max-images 0, or --device cpu.") from error

    def preprocess(self, data: bytes) -> Inputs:
        """Decodes a file, and runs the image processor. Any thread may call it."""
        return dict(self._processor(images=pixels.decoded(data), return_tensors="pt"))

    @contextmanager
    def running(self) -> Iterator[None]:
        """For `encode`. These settings are the thread's, so they may not outlast a pause."""
        threads = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            with torch.inference_mode():
                yield
        finally:
            torch.set_num_threads(threads)

    def encode(self, inputs: Inputs, pause: Callable[[], None]) -> np.ndarray:
        """The image's rows, in float32 [row, 1 + DeepStack layer, hidden]. It calls `pause` after each piece."""
        device, dtype = self._kernels.device, self._kernels.dtype

        def placed(value: torch.Tensor) -> torch.Tensor:
            return value.to(device, dtype if value.is_floating_point() else None)

        def wait_and_pause() -> None:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            pause()

        _pause.set(wait_and_pause)
        tiles = ({name: placed(value) for name, value in tile.items()} for tile in self._family.tiles(inputs))
        rows = [torch.stack(list(self._family.encode(self._model, tile)), 1) for tile in tiles]
        return torch.cat(rows).float().cpu().numpy()


def _triton_kernels(device: torch.device) -> Kernels:
    from heddle.core.backends.cuda import eager
    from heddle.core.backends.cuda.gpu import Gpu

    return eager.EagerKernels(Gpu(device))


def _cpu_kernels(threads: int) -> Kernels:
    """A tower is bound by arithmetic, so it keeps 16 bits."""
    from heddle.core.backends.cpu import eager
    from heddle.core.backends.cpu.thread_pool import ThreadPool

    return eager.EagerKernels(ThreadPool(threads), 16, PIECE_ROWS)
