"""A start that cannot succeed ends in one clear sentence."""

import json
import shutil
import socket

import psutil
import pytest
from mock_hub import MockHub

from heddle.api.config.fields import Size
from support import eventually, fetch, is_gone, refusal


@pytest.fixture(scope="module")
def hub():
    with MockHub() as server:
        yield server.url
        server.shutdown()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("org/gated", "is gated: ask for access"),
        ("org/absent", "neither a folder nor"),
        ("./no/such", "neither a folder"),
    ],
)
def test_a_missing_or_gated_model(heddle_server, hub, model, cause):
    assert cause in refusal(heddle_server(model=model, env={"HF_ENDPOINT": hub}))


def test_a_hub_that_cannot_be_reached(heddle_server):
    assert "could not be downloaded" in refusal(heddle_server(model="org/absent", env={"HF_HUB_OFFLINE": "1"}))


def test_a_model_too_large_for_memory(heddle_server, heddle_toy, tmp_path):
    file = shutil.copytree(heddle_toy, tmp_path / "huge") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"intermediate_size": 2**34}))
    assert "weights need 8064.0 GiB of memory" in refusal(heddle_server(model=file.parent))


def test_a_checkpoint_that_the_engine_refuses(heddle_server, heddle_toy, tmp_path):
    (shutil.copytree(heddle_toy, tmp_path / "cut") / "model.safetensors").write_text("version https://git-lfs")
    assert "model.safetensors is only a Git LFS pointer" in refusal(heddle_server(model=tmp_path / "cut"))


def test_a_busy_port(heddle_server):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"Port {port} is in use" in refusal(heddle_server("--port", str(port)))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "--allow-unauthenticated"),
        (["--host", ""], "would let anyone"),
        (["--max-context", "5000"], "own limit is 2048"),
        (["--ranks", "5"], "one of the model's 4 heads"),
        (["--device", "cuda", "--ranks", "4"], "this host has 4 ranks and 0 GPUs"),
        (["--top-p", "2"], "--top-p"),
        (["--cache-memory", "4"], "such as 512MiB"),
    ],
)
def test_a_bad_setting(heddle_server, flags, cause):
    assert cause in refusal(heddle_server(*flags, env={"CUDA_VISIBLE_DEVICES": ""}))


@pytest.mark.parametrize("text", ["1.5G", "1.5 GiB", "1536mb", "1610612736"])
def test_a_size_may_be_spelled_in_the_usual_ways(text):
    assert Size(text) == 3 * 2**29


def test_the_reference_back_end_serves_and_says_that_seeds_are_not_exact(heddle_server):
    server = heddle_server("--backend", "reference", "--cache-memory", "100KiB")
    _, body = fetch(f"{server.url}/v1/completions", {"prompt": "a", "max_tokens": -1, "ignore_eos": True})
    assert body["usage"]["total_tokens"] == 192
    assert "may vary" in server.log


def test_a_signal_ends_a_first_start_and_its_helper(heddle_server, tmp_path):
    server = heddle_server("--device=cpu", env={"XDG_CACHE_HOME": str(tmp_path)})
    front = psutil.Process(server.process.pid)
    eventually(lambda: len(front.children()) == 2)
    children = front.children()
    assert server.stop() == 0
    eventually(lambda: all(map(is_gone, children)))
