"""Starts with no hub, from the cache that another program filled."""

import os
import shutil
import socket

import pytest
from huggingface_hub import close_session, constants
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from transformers import AutoModel

from heddle.api.config.settings import EngineSettings
from heddle.api.engine.loading import open_model
from heddle.api.inputs.templates import TemplateCatalog
from heddle.core.errors import StartError
from heddle.core.toy import toy_model, write_toy
from heddle.core.weights import hub
from heddle.scheduler.multihost.cluster import Cluster
from support import prepared, random_model, write_adapter

COMMIT = "c" * 40


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Puts a folder into an empty cache as `from_pretrained` does, which keeps no list of the repository's files."""
    for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(variable)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    close_session()

    def add(name, source, undownloaded=()):
        root = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        folder = shutil.copytree(source, root / "snapshots" / COMMIT)
        (root / "refs").mkdir()
        (root / "refs/main").write_text(COMMIT)
        if undownloaded:  # a sharded model does come with the list
            names = [*undownloaded, *os.listdir(folder)]
            write_tree_cache(str(root), COMMIT, {name: TreeCacheEntry(size=1, blob_id="0") for name in names})
        return folder

    yield add
    close_session()


@pytest.fixture
def closed_port(cache, monkeypatch):
    """The hub's address is this one, at which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        yield url


@pytest.mark.parametrize("hub_state", ["offline", "unreachable"])
def test_a_model_its_adapter_tokenizer_and_draft_start_from_the_cache(cache, heddle_toy, tmp_path, request, hub_state):
    if hub_state == "unreachable":
        request.getfixturevalue("closed_port")
    folder = cache("org/model", heddle_toy, undownloaded=["merges.txt", "preprocessor_config.json"])
    toy_model().save_pretrained(tmp_path / "draft")
    cache("org/draft", tmp_path / "draft")
    write_adapter(toy_model(), tmp_path / "adapter", {})
    cache("org/adapter", tmp_path / "adapter")
    (cache("org/tokenizer", heddle_toy) / "model.safetensors").unlink()
    settings = EngineSettings(model="org/model", device="cpu", lora=["a=org/adapter"], draft="org/draft")
    assert open_model(settings, Cluster(), TemplateCatalog({}, {}))[0].worker_config.folder == str(folder)
    assert (prepared("org/model", revision=COMMIT, tokenizer="org/tokenizer") / "model.safetensors").exists()


def test_the_format_that_is_cached_is_taken_over_one_that_is_only_listed(cache, tmp_path):
    source = write_toy(tmp_path / "toy")
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    cache("org/model", source, undownloaded=["model.safetensors"])
    assert list(hub.locate("org/model").weights) == ["pytorch_model.bin"]


def test_a_copy_that_lacks_what_decides_the_answers_is_refused_by_name(cache, heddle_toy):
    cache("org/embedder", heddle_toy, undownloaded=["modules.json"])
    with pytest.raises(StartError, match=r"lacks modules\.json of org/embedder.*HF_HUB_OFFLINE"):
        prepared("org/embedder")
    (cache("org/model", heddle_toy) / "model.safetensors").unlink()
    with pytest.raises(StartError, match="lacks the weights of org/model"):
        prepared("org/model")


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ALL_PROXY", "socks://me:secret@127.0.0.1:1"),
        ("https_proxy", "http://me:secret/word@127.0.0.1:1"),
        ("HTTP_PROXY", "me:secret@127.0.0.1:port"),
    ],
)
def test_a_rejected_proxy_is_named_without_its_password(
    cache, closed_port, heddle_toy, monkeypatch, caplog, variable, value
):
    monkeypatch.setenv("HTTPS_PROXY" if variable == "ALL_PROXY" else "ALL_PROXY", closed_port)
    monkeypatch.setenv(variable, value)
    with pytest.raises(StartError, match=f"rejects the proxy in {variable}: ") as refused:
        hub.locate("org/absent")
    assert cache("org/model", heddle_toy) == hub.locate("org/model").folder
    assert "secret" not in str(refused.value) + caplog.text


def test_a_proxy_that_is_down_is_named_too(closed_port, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", closed_port.replace("//", "//me:secret@"))
    with pytest.raises(StartError, match="a proxy is set in HTTP_PROXY") as refused:
        hub.locate("org/absent")
    assert "secret" not in str(refused.value)


def test_an_embedder_starts_only_if_the_cache_tells_how_it_pools(cache, heddle_toy, tmp_path):
    source = shutil.copytree(heddle_toy, tmp_path / "encoder")
    random_model(source, "bert", AutoModel, num_key_value_heads=4)
    folder = cache("org/encoder", source)
    with pytest.raises(StartError, match="does not tell how it pools"):
        prepared("org/encoder")
    (absent := folder.parents[1] / ".no_exist" / COMMIT).mkdir(parents=True)
    (absent / "modules.json").touch()  # as the hub's client notes a 404
    assert prepared("org/encoder") == folder
