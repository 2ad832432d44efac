"""`rank.py PLACEMENT` is one rank of a group that `support.logits_from_ranks` starts."""

import os
import sys
from pathlib import Path

import msgspec
import torch

from heddle.core.config import RankPlacement
from heddle.core.distributed.group import ProcessGroup
from support import TRITON_DEVICE, logits_of, open_backend

group = ProcessGroup(msgspec.json.decode(sys.argv[1], type=RankPlacement))
results = []
folders, tokens, kind, settings = torch.load("inputs.pt")
if kind == "triton":  # NCCL would want a GPU for each rank, but Gloo lets them share one
    group.device = torch.device(TRITON_DEVICE)
adapter = len(settings.get("adapters", ())) - 1  # the last LoRA adapter, or -1 for none
cut = min(33, len(tokens) - 2)
chunks = [(0, cut), (cut, cut + 1), (cut + 1, len(tokens))]
for folder in folders:
    group.all_min(0)  # no rank may still be using the shared memory when the next model resizes it
    backend = open_backend(Path(folder), kind, 1, group, **settings)
    chunked = [
        logits_of(backend, (1, 0, [5, 6]), (2, start, tokens[start:stop]), adapters=[-1, adapter])[2:]
        for start, stop in chunks
    ]
    results.append((logits_of(backend, (0, 0, tokens), adapters=[adapter]), torch.cat(chunked)))
if group.rank == 0:
    torch.save(results, "logits.pt")
group.all_min(0)
os._exit(0)
