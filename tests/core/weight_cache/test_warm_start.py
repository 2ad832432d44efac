"""A model that is mapped from the weight cache gives the bits of one that was just packed."""

import pytest
import torch
from family_models import FAMILY_MODELS
from gguf_models import source_model, source_tokenizer
from hybrid_models import HYBRIDS
from transformers import AutoModel
from writers import write_gguf

from heddle.core import loader
from heddle.core.backends.cpu.form import VNNI
from heddle.core.backends.cpu.packing import Packer
from heddle.core.config import WorkerConfig
from heddle.core.models.hf_config import read_model_config
from support import logits_of, open_backend, prepared, random_model, random_tokens, write_adapter

TOKENS = random_tokens(40)
BOUND = 2**30
MODELS = FAMILY_MODELS | HYBRIDS
QUICK = "gemma4_small", "deepseek_v3", "qwen3_next"


def check_warm_start(monkeypatch, folder, batches=({},), **settings):
    def run(bound):
        backend = open_backend(folder, weight_cache=bound, **settings)
        return backend.arithmetic, [logits_of(backend, (0, 0, TOKENS), **batch) for batch in batches]

    arithmetic, expected = run(0)
    cold = run(BOUND)
    monkeypatch.delattr(loader, "_open_weights")
    monkeypatch.delattr(Packer, "requantized")
    for start in cold, run(BOUND):
        assert start[0] == arithmetic
        assert all(map(torch.equal, start[1], expected))
    return expected


@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in MODELS]
)
def test_a_warm_start_reads_no_weights_and_changes_no_bit(tmp_path, monkeypatch, family):
    MODELS[family](tmp_path)
    check_warm_start(monkeypatch, tmp_path)


def test_an_encoder_is_kept(tmp_path, monkeypatch):
    random_model(tmp_path, "bert", AutoModel, num_key_value_heads=4)
    check_warm_start(monkeypatch, tmp_path, [dict(position_ids=list(range(len(TOKENS))))])


def test_a_gguf_files_blocks_are_kept(tmp_path, monkeypatch):
    file = write_gguf(source_model("qwen3.5 moe"), source_tokenizer(), tmp_path / "model.gguf", "Q4_0")
    check_warm_start(monkeypatch, prepared(file))


def test_adapters_and_the_self_draft_are_kept(tmp_path, monkeypatch):
    model = random_model(tmp_path, "qwen2", tie_word_embeddings=True)
    write_adapter(model, tmp_path / "lora", dict(r=4, target_modules=["q_proj", "down_proj"]))
    batches = {}, dict(adapters=[0]), dict(draft=True)
    logits = check_warm_start(monkeypatch, tmp_path, batches, draft="self", adapters=[str(tmp_path / "lora")])
    assert not any(torch.equal(logits[0], other) for other in logits[1:])


def test_a_draft_model_is_kept_apart_from_the_same_files_as_a_model(tmp_path, monkeypatch):
    random_model(tmp_path)
    fields = dict(tokenizer_size=258, backend="cpu", threads=1, max_running=4)
    draft = WorkerConfig(folder=str(tmp_path), model=read_model_config(tmp_path), **fields)
    assert not torch.equal(*check_warm_start(monkeypatch, tmp_path, [{}, dict(draft=True)], draft=draft))


@pytest.mark.parametrize("quantize", ["int4", *["w8a8"] * VNNI])
def test_weights_that_were_quantized_at_load_are_kept_apart(tmp_path, monkeypatch, quantize):
    random_model(tmp_path)
    open_backend(tmp_path, weight_cache=BOUND)
    check_warm_start(monkeypatch, tmp_path, quantize=quantize)


def test_recurrent_states_lie_in_their_own_pages_after_a_start_with_another_kv_cache_dtype(tmp_path):
    MODELS["lfm2"](tmp_path)
    open_backend(tmp_path, weight_cache=BOUND, kv_cache_dtype="int8")
    packed, mapped = (open_backend(tmp_path, weight_cache=bound) for bound in (0, BOUND))
    assert torch.equal(logits_of(packed, (0, 0, TOKENS)), logits_of(mapped, (0, 0, TOKENS)))
    assert (packed.recorder.cache == mapped.recorder.cache).all()
