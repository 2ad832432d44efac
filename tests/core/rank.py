"""One rank of a test's group: `rank.py FOLDER BACKEND PLACE`. Rank 0 saves logits for the tokens in the folder."""

import os
import sys
from pathlib import Path

import msgspec
import torch

from heddle.core import lockstep
from heddle.core.group import Group
from heddle.core.setup import Place
from support import TRITON_DEVICE, logits_of, open_backend

folder, kind, place = sys.argv[1:]
group = Group(msgspec.json.decode(place, type=Place))
if kind == "triton":  # NCCL would want a GPU for each rank, but Gloo lets them share one
    group.device = torch.device(TRITON_DEVICE)
backend = open_backend(Path(folder), kind, 1, group)
if group.rank:
    lockstep.follow(backend, group)
leader, tokens = lockstep.Leader(backend, group), torch.load("tokens.pt")
whole = logits_of(leader, (0, 0, tokens))
pieces = [logits_of(leader, (1, 0, [5, 6]), (2, a, tokens[a:b]))[2:] for a, b in [(0, 33), (33, 34), (34, len(tokens))]]
torch.save((whole, torch.cat(pieces)), "logits.pt")
os._exit(0)
