"""A test that `test_arm.py` runs in the emulator, with what it has prepared in the folder that `ARM_FOLDER` names."""

import os
from pathlib import Path

import torch

from support import in_chunks, logits_of, mean_kl, open_backend


def test_a_model_has_the_logits_that_transformers_gave_on_the_host_and_the_same_bits_in_chunks():
    folder = Path(os.environ["ARM_FOLDER"])
    tokens, expected = torch.load(folder / "expected.pt")
    backend = open_backend(folder, threads=3)
    found = logits_of(backend, (0, 0, tokens))
    assert mean_kl(expected, found) <= 3e-4
    assert torch.equal(in_chunks(backend, tokens, [0, 1, 34, len(tokens) - 1]), found)
