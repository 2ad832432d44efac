"""`rank.py PLACE` is one rank of a group that `support.logits_from_ranks` starts."""

import os
import sys
from pathlib import Path

import msgspec
import torch

from heddle.core.config import RankPlacement
from heddle.core.distributed.group import ProcessGroup
from support import TRITON_DEVICE, logits_of, open_backend

group, results = ProcessGroup(msgspec.json.decode(sys.argv[1], type=RankPlacement)), []
folders, tokens, kind, settings = torch.load("orders.pt")
if kind == "triton":  # NCCL would want a GPU for each rank, but Gloo lets them share one
    group.device = torch.device(TRITON_DEVICE)
adapters = [len(settings.get("adapters", ())) - 1]
for folder in folders:
    group.all_min(0)  # the shared memory changes its size
    backend, cuts = open_backend(Path(folder), kind, 1, group, **settings), [(0, 33), (33, 34), (34, len(tokens))]
    pieces = [logits_of(backend, (1, 0, [5, 6]), (2, a, tokens[a:b]), adapters=[-1, *adapters])[2:] for a, b in cuts]
    results.append((logits_of(backend, (0, 0, tokens), adapters=adapters), torch.cat(pieces)))
if group.rank == 0:
    torch.save(results, "logits.pt")
group.all_min(0)
os._exit(0)
