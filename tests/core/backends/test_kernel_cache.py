"""Whatever becomes of the kernel cache, a kernel is there and right."""

import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

from heddle.core.backends.cpu import compiler
from heddle.core.backends.cpu.compiler import Ints, Kernel

FACTOR = 0x1234_5678_9ABC


def multiply(number: int, result: Ints) -> None:
    result[0] = number * FACTOR


def run():
    """Returns whether the kernel came from the cache."""
    compiled = Kernel(multiply).compiled
    result = np.zeros(1, np.int64)
    compiled.ctypes(3, result.ctypes.data_as(compiled.ctypes.argtypes[1]))
    assert result[0] == 3 * FACTOR
    return bool(compiled.cache_hits)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "_cache_folder", lambda: tmp_path / "kernels")
    assert (run(), run()) == (False, True)
    return tmp_path / "kernels"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data.replace(FACTOR.to_bytes(8, "little"), bytes(8)),
    ],
    ids=["empty", "cut off", "zeros", "other machine code"],
)
def test_a_damaged_file_is_compiled_again_and_replaced(folder, damage):
    for file in folder.iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert (run(), run()) == (False, True)


def test_a_full_disk_keeps_nothing_and_leaves_nothing_behind(folder):
    shutil.rmtree(folder)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        assert not run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(folder.iterdir())


def test_a_folder_that_cannot_be_made_is_done_without(folder):
    shutil.rmtree(folder)
    folder.touch()
    assert (run(), run()) == (False, False)


def test_a_folder_that_cannot_be_written_is_still_read(folder, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)  # root could write whatever the folder's mode
    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert run()
