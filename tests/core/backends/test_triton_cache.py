"""Whatever becomes of Triton's cache, a kernel is there and right. It is compiled for a GPU, without one."""

import tempfile

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import FileCacheManager
from triton.runtime.jit import JITFunction

from heddle.core.backends.cuda.kernel_cache import CheckedCache


@JITFunction
def store_one(result):
    tl.store(result, 1)


def compiled():
    return triton.compile(ASTSource(store_one, {"result": "*i32"}), GPUTarget("cuda", 90, 32))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(triton.knobs.cache, "manager_class", CheckedCache)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "triton"


@pytest.mark.parametrize("name", ["store_one.json", "store_one.cubin", "__grp__store_one.json"])
def test_a_file_that_is_cut_off_is_compiled_again(folder, monkeypatch, name):
    expected = compiled().asm["ptx"]
    [file] = folder.rglob(name)
    size = file.stat().st_size
    file.write_bytes(file.read_bytes()[:20])
    assert compiled().asm["ptx"] == expected
    assert file.stat().st_size == size
    monkeypatch.setattr(FileCacheManager, "put", None)  # the next one comes from the cache
    assert compiled().kernel.startswith(b"\x7fELF")


def test_a_folder_that_cannot_be_made_is_done_without(folder):
    folder.touch()
    assert compiled().kernel.startswith(b"\x7fELF")


def test_a_full_disk_is_done_without(folder, monkeypatch):
    put = FileCacheManager.put

    def put_elsewhere(cache, *arguments):
        if cache.cache_dir.startswith(str(folder)):
            raise OSError("No space left on device")
        return put(cache, *arguments)

    monkeypatch.setattr(FileCacheManager, "put", put_elsewhere)
    assert compiled().kernel.startswith(b"\x7fELF")
