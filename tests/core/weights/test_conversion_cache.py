"""Whatever becomes of a converted model's folder in the cache, the model starts."""

import os
import shutil
import tempfile

import pytest

from support import prepared


@pytest.fixture
def convert(heddle_toy, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: prepared(heddle_toy, tokenizer=str(heddle_toy))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("damage", [lambda file: os.truncate(file, 10), os.unlink], ids=["cut off", "deleted"])
@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja"])
def test_a_damaged_folder_is_made_again(convert, name, damage):
    folder = convert()
    expected = contents(folder)
    damage(folder / name)
    assert contents(convert()) == expected


def test_a_cache_that_cannot_be_written_is_done_without(convert, tmp_path):
    (tmp_path / "cache").touch()
    assert (convert() / "tokenizer.json").exists()


def test_a_folder_does_not_follow_a_link_by_which_its_model_was_once_named(convert, heddle_toy, tmp_path):
    (current := tmp_path / "current").symlink_to(heddle_toy)
    prepared(current, tokenizer=str(heddle_toy))
    current.unlink()
    current.symlink_to(shutil.copytree(heddle_toy, tmp_path / "next version"))
    assert (convert() / "model.safetensors").samefile(heddle_toy / "model.safetensors")
