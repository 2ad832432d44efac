"""The cache of what is derived from models stays within its bounds."""

import os

import pytest

from heddle.core import model_cache


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def store(key, used_at):
    model_cache.store(key, lambda folder: (folder / "data").write_bytes(bytes(1000)))
    folder = model_cache.find(key)
    os.utime(folder, (used_at, used_at))
    return folder


@pytest.mark.parametrize(("bound", "value"), [("MAX_ENTRIES", 3), ("MAX_BYTES", 3500)])
def test_the_least_recently_used_give_way_unless_a_server_holds_them(monkeypatch, bound, value):
    monkeypatch.setattr(model_cache, bound, value)
    served = store("served", used_at=1)
    store("used", used_at=2)
    store("unused", used_at=3)
    assert model_cache.find("used")
    with model_cache.held(served):
        store("fourth", used_at=4)
        store("fifth", used_at=5)
    assert sorted(os.listdir(served.parent)) == ["fifth", "fourth", "served", "used"]


def test_a_full_disk_leaves_nothing_behind(tmp_path):
    def fill(folder):
        (folder / "data").write_bytes(b"half")
        raise OSError("No space left on device")

    model_cache.store("entry", fill)
    assert not os.listdir(tmp_path / "heddle/models")
