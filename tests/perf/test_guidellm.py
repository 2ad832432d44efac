"""guidellm, in an environment of its own, measures the same server."""

import json
import os
import subprocess

import pytest

pytestmark = pytest.mark.full

CLIENTS = 4
REQUESTS = 24
PROMPT_TOKENS = 128
NEW_TOKENS = 64


def from_guidellm(program, url, tokenizer, folder, extra):
    backend = {"kind": "openai_http", "target": url, "request_format": "/v1/completions", **extra}
    settings = {
        "backend": backend,
        "profile": {"kind": "concurrent", "streams": CLIENTS},
        "constraint": {"kind": "max_requests", "count": REQUESTS},
        "tokenizer": {"kind": "huggingface_auto", "model": str(tokenizer)},
        "data": {"kind": "synthetic_text", "prompt_tokens": PROMPT_TOKENS, "output_tokens": NEW_TOKENS},
        "output": {"kind": "json", "path": str(folder / "guidellm.json")},
    }
    flags = [f"--{name}={json.dumps(value)}" for name, value in settings.items()]
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([program, "run", "--disable-console", *flags], check=True, cwd=folder, env=env)
    metrics = json.loads((folder / "guidellm.json").read_text())["benchmarks"][0]["metrics"]
    return {
        "tokens/s": metrics["output_tokens_per_second"]["successful"]["mean"],
        "requests/s": metrics["requests_per_second"]["successful"]["mean"],
        "first token": metrics["time_to_first_token_ms"]["successful"]["median"],
        "per token": metrics["inter_token_latency_ms"]["successful"]["median"],
        "whole request": 1000 * metrics["request_latency"]["successful"]["median"],
    }


def from_heddle(result):
    return {
        "tokens/s": result["tokens_per_second"],
        "requests/s": result["requests_per_second"],
        "first token": result["first_token"]["p50"],
        "per token": result["per_token"]["p50"],
        "whole request": result["latency"]["p50"],
    }


def test_the_figures_are_within_a_tenth_of_guidellms(bench, mock, environment, heddle_toy, tmp_path):
    program = environment("guidellm", "guidellm==0.8.1", borrow=True) / "guidellm"
    delays = {"mock": {"first": 0.3, "gap": 0.015}}
    theirs = from_guidellm(program, mock.url, heddle_toy, tmp_path, {"model": "mock", "extras": {"body": delays}})
    sizes = "--clients", CLIENTS, "--requests", REQUESTS, "--prompt-tokens", PROMPT_TOKENS, "--new-tokens", NEW_TOKENS
    ours = from_heddle(bench.json(mock.url, *sizes, "--extra", delays)[0])
    print(f"Ours: {ours}\nTheirs: {theirs}")
    assert ours == pytest.approx(theirs, rel=0.1)
