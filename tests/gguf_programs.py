"""Drives llama.cpp, which runs GGUF files, and Ollama, which writes them."""

import json
import os
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from support import PROSE, eventually, fetch

# With 32 rows or more, a build with BLAS widens the weights to float32, as the usual builds for a CPU never do.
WITHOUT_BLAS = "-ub", 16


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def _serving(command, port, **options):
    def is_listening():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, **options) as server:
        try:
            eventually(is_listening)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@contextmanager
def llama_server(programs, file, *flags):
    """Yields its URL. Its attention is in float32."""
    port = _free_port()
    command = [programs / "llama-server", "-m", file, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["-c", "256", "-t", "1", "-np", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", *flags]
    with _serving(command, port) as url:
        eventually(lambda: fetch(f"{url}/health")[0] == 200)
        yield url


def llama_cpps_logprobs(programs, file, prompt, *flags):
    """Of the ten likeliest tokens after `prompt`."""
    with llama_server(programs, file, *flags) as url:
        # It reports nothing if the token that it samples is only a part of a character.
        request = {"prompt": prompt, "n_predict": 1, "n_probs": 10, "logit_bias": [[65, 100]]}
        body = fetch(f"{url}/completion", request)[1]
    return {each["id"]: each["logprob"] for each in body["completion_probabilities"][0]["top_logprobs"]}


@contextmanager
def ollamas_converter(programs, home):
    """Yields a function that converts a folder of safetensors, and returns the GGUF file."""
    port = _free_port()
    settings = dict(HOME=home, OLLAMA_MODELS=home / "models", OLLAMA_HOST=f"127.0.0.1:{port}", OLLAMA_NO_CLOUD=1)
    environment = os.environ | {name: str(value) for name, value in settings.items()}

    def convert(folder):
        (folder / "Modelfile").write_text("FROM .")
        subprocess.run([programs / "ollama", "create", "model"], cwd=folder, env=environment, check=True)
        manifest = json.loads(next(home.glob("models/manifests/*/library/model/latest")).read_text())
        digest = next(layer["digest"] for layer in manifest["layers"] if layer["mediaType"].endswith(".model"))
        file = folder.with_suffix(".gguf")
        file.hardlink_to(home / "models" / "blobs" / digest.replace(":", "-"))
        return file

    with _serving([programs / "ollama", "serve"], port, env=environment):
        yield convert


def perplexitys_logprobs(program, file, *flags, context=512):
    """Runs `llama-perplexity`, of llama.cpp or a fork, on prose. Returns the tokens, and the later half's logprobs.

    Each row is stored as a step, a least value, and 16 bits for each token.
    """
    with tempfile.TemporaryDirectory() as folder:
        text, saved = Path(folder, "text"), Path(folder, "logits")
        text.write_text(PROSE[: 12 * context])
        command = [program, "-m", file, "-f", text, "-c", context, "-b", context, "--chunks", 1, "-t", 1, *flags]
        run = subprocess.run([*map(str, command), "--kl-divergence-base", saved], capture_output=True, cwd=folder)
        assert run.returncode == 0, run.stderr[-2000:]
        data = saved.read_bytes()
    _, vocab_size, _, *tokens = np.frombuffer(data, np.int32, 3 + context, len(b"_logits_")).tolist()
    row = np.dtype([("step", "f4", 1), ("least", "f4", 1), ("codes", "u2", vocab_size + vocab_size % 2)])
    rows = np.frombuffer(data, row, offset=len(b"_logits_") + 4 * (3 + context))
    return tokens[:-1], torch.from_numpy(rows["least"] + rows["step"] * rows["codes"][:, :vocab_size])
