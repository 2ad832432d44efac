"""Tensors are mapped from their files one by one, whatever the files' size and the tensors' number."""

import json
import os
from pathlib import Path

import psutil
import pytest
import torch
from gguf import GGMLQuantizationType

from heddle.core.weights.formats.containers import open_tensors
from heddle.core.weights.formats.gguf.header import TensorInfo
from heddle.core.weights.formats.gguf.tensors import lazy, unstacked
from heddle.core.weights.mapping import map_bytes


def test_a_shard_may_be_larger_than_the_memory(tmp_path):
    """Gemma 4's have 50 GB. This one is sparse, and takes no room."""
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    entries = dict(
        first=dict(dtype="U8", shape=[size], data_offsets=[0, size]),
        last=dict(dtype="F32", shape=[2], data_offsets=[size, size + 8]),
    )
    header = json.dumps(entries).encode()
    file = tmp_path / "model.safetensors"
    with file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        stream.seek(size, os.SEEK_CUR)
        stream.write(torch.tensor([1.5, -2.0]).numpy().tobytes())
    assert open_tensors(file)["last"].read().tolist() == [1.5, -2.0]


def test_open_experts_hold_no_file_descriptors_and_are_unmapped_with_their_last_view(tmp_path):
    file = tmp_path / "experts"
    values = torch.randn(512, 2, 8)
    file.write_bytes(values.numpy().tobytes())
    stack = TensorInfo(file=file, ggml_type=GGMLQuantizationType.F32, shape=(512, 2, 8), start=0, size=values.nbytes)
    descriptors = psutil.Process().num_fds()
    rows = [lazy(expert).read()[1] for expert in unstacked(stack)]
    assert psutil.Process().num_fds() < descriptors + 100
    assert torch.equal(torch.stack(rows), values[:, 1])
    del rows
    assert str(file) not in Path("/proc/self/maps").read_text()


def test_a_file_is_never_written_to_nor_mapped_beyond_its_end(tmp_path):
    file = tmp_path / "bytes"
    file.write_bytes(b"abcd")
    map_bytes(file, 1, 3).zero_()
    assert file.read_bytes() == b"abcd"
    with pytest.raises(ValueError, match="cut off"):
        map_bytes(file, 1, 4)
