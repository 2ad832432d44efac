"""Downloads from the hub."""

import pytest
from huggingface_hub import hf_hub_download

from heddle.core.weights import hub
from support import SMOL

pytestmark = pytest.mark.slow


def test_a_copy_that_another_program_began_is_completed(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    hf_hub_download(SMOL, "config.json")
    folder = hub.locate(SMOL).folder
    assert folder.is_relative_to(tmp_path)
    assert {"tokenizer.json", "generation_config.json"} <= {file.name for file in folder.iterdir()}
