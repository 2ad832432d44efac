"""`seeing_rank.py PLACEMENT` is like `rank.py`, for a prompt with images. Rank 0 broadcasts each batch."""

import os
import sys
from pathlib import Path

import msgspec
import torch
from seeing import Seeing, noise

from heddle.core.config import RankPlacement
from heddle.core.distributed import broadcast
from heddle.core.distributed.group import ProcessGroup
from support import TRITON_DEVICE

group = ProcessGroup(msgspec.json.decode(sys.argv[1], type=RankPlacement))
[folder], tokens, kind, settings = torch.load("inputs.pt")
if kind == "triton":  # NCCL would want a GPU for each rank, but Gloo lets them share one
    group.device = torch.device(TRITON_DEVICE)
seeing = Seeing(Path(folder), kind, group=group)
if group.rank:
    broadcast.follow(seeing.backend, group)
seeing.forward = broadcast.BroadcastingBackend(seeing.backend, group).forward
pictures = [noise(*size) for size in settings["sizes"]]
torch.save([seeing.prompt_logits(tokens, pictures, budget) for budget in (512, 16)], "logits.pt")
os._exit(0)
