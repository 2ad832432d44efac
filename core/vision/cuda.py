"""A vision tower's kernels on a GPU."""

import torch

from heddle.core.backends.cuda.eager import EagerKernels
from heddle.core.backends.cuda.gpu import Gpu
from heddle.core.vision.kernels import TowerKernels


class TritonTowerKernels(TowerKernels):
    kernels: EagerKernels
    piece_scores = 2**28  # fewer would leave most of a GPU idle, and its fused kernels store none

    def __init__(self, device: torch.device) -> None:
        super().__init__(EagerKernels(Gpu(device)))

    def pause(self) -> None:
        """A slice of time is measured on the host."""
        if self.kernels.device.type == "cuda":
            torch.cuda.synchronize(self.kernels.device)
        super().pause()
