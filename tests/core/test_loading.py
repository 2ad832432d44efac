"""Loading a model: bad checkpoints and configs, and the memory that the KV cache and a draft model get."""

import json

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from heddle.api.config.settings import Settings
from heddle.api.engine.resolve import resolve_model
from heddle.core import loader
from heddle.core.backends.cpu import backend as cpu_backend
from heddle.core.backends.cpu.form import FORMS
from heddle.core.config import RankPlacement, WorkerConfig
from heddle.core.distributed.group import ProcessGroup
from heddle.core.errors import StartError
from heddle.core.machine import free_memory, usable_cores
from heddle.core.memory_plan import Memory, plan_memory
from heddle.core.models.hf_config import read_model_config
from heddle.core.toy import toy_model
from heddle.core.weights.memory import draft_bytes, weight_bytes
from heddle.core.weights.stamps import stamp_of
from heddle.scheduler.multihost.cluster import Cluster
from support import expected_logits, logits_of, mean_kl, open_backend, random_tokens

NORM = "model.norm.weight"


@pytest.fixture
def folder(tmp_path):
    toy_model().save_pretrained(tmp_path)
    return tmp_path


def edit_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def edit_weights(folder, changes):
    file = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in (load_file(file) | changes).items() if tensor is not None}
    save_file(weights, file, {"format": "pt"})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({NORM: None}, f"lacks the tensor {NORM}"),
        ({NORM: torch.ones(3)}, r"shape \(3,\), but the model's config implies \(64,\)"),
        ({NORM: torch.ones(64, dtype=torch.int8)}, "is torch.int8"),
        ({"model.extra": torch.ones(3)}, "no place for, such as model.extra"),
    ],
)
def test_a_missing_misshapen_or_unused_tensor_is_refused(folder, changes, cause):
    edit_weights(folder, changes)
    with pytest.raises(StartError, match=cause):
        open_backend(folder)


def test_a_cut_off_file_or_a_missing_shard_is_named(folder, tmp_path_factory):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(StartError, match=r"model\.safetensors is missing, cut off"):
        open_backend(folder)
    sharded = tmp_path_factory.mktemp("sharded")
    toy_model().save_pretrained(sharded, max_shard_size="100KB")
    shard = next(sharded.glob("model-00002-*"))
    shard.unlink()
    with pytest.raises(StartError, match=shard.name):
        open_backend(sharded)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "unheard"}, "model_type 'unheard'"),
        ({"model_type": ["x"]}, "model_type"),
        ({"quantization_config": "gptq"}, "not an object"),
        ({"model_type": "t5"}, "both an encoder and a decoder"),
        ({"hidden_act": "relu"}, "activation is 'relu': try --backend transformers"),
        ({"quantization_config": {"bits": 3}}, "gptq has the bits 3"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "version 'gemv'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantized by 'bitsandbytes'"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1.0}}, "spiral"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "layers"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(folder, fields, cause):
    edit_config(folder, **fields)
    with pytest.raises(StartError, match=cause):
        read_model_config(folder)


def test_a_config_in_the_old_spelling_and_saved_by_notepad_reads_the_same(folder):
    edit_config(folder, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0})
    expected = read_model_config(folder)
    file = folder / "config.json"
    fields = json.loads(file.read_text()) | {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 500.0}
    del fields["rope_parameters"]
    file.write_text(json.dumps(fields, indent=2), "utf-8-sig", newline="\r\n")
    assert read_model_config(folder) == expected


def test_the_context_may_be_asked_for_up_to_its_scaled_length(folder):
    edit_config(folder, rope_parameters={"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0})
    assert [read_model_config(folder, asked).context for asked in (None, 5000, 10**6)] == [2048, 5000, 8192]


def test_a_tied_config_over_two_different_tables_follows_transformers(folder):
    edit_config(folder, tie_word_embeddings=True)
    expected = expected_logits(AutoModelForCausalLM.from_pretrained(folder), [1, 2, 3])
    assert mean_kl(expected, logits_of(open_backend(folder), (0, 0, [1, 2, 3]))) < 3e-4


def capacity_of(folder, **settings):
    config = read_model_config(folder)
    worker_config = WorkerConfig(
        folder=str(folder), model=config, tokenizer_size=258, backend="reference", threads=1, max_running=2
    )
    worker_config = msgspec.structs.replace(worker_config, stamp=stamp_of(worker_config), **settings)
    return loader.load(worker_config, ProcessGroup(RankPlacement()), lambda *_: None)[1]


def test_the_context_is_the_smaller_of_the_models_and_the_kv_caches(folder):
    token_bytes = 2 * 2 * 2 * 16 * 4  # layers, key and value, KV heads, head_dim, float32
    assert capacity_of(folder).context == 2048
    assert capacity_of(folder, cache_memory=320 * token_bytes).context == 320
    with pytest.raises(StartError, match=r"400 tokens needs 208\.0 KiB of cache, but the cache has 160\.0 KiB"):
        capacity_of(folder, cache_memory=320 * token_bytes, max_context=400)
    with pytest.raises(StartError, match=r"--cache-memory is .* but only"):
        capacity_of(folder, cache_memory=2**50)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box\n",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pod/box/memory.max": "max\n",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
            "sys/fs/cgroup/pod/memory.max": "5000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 3000\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.stat": "total_cache 3000\ntotal_rss 1000\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limits_bound_threads_and_memory(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cores(tmp_path), free_memory(tmp_path)) == (1, 4000)


@pytest.mark.parametrize(
    ("spare", "settings", "expected"),
    [
        (2**26, {}, "self"),
        (2**26, dict(cache_memory=2**26 - 2**10), None),
        (2**26, dict(quantize="int8"), None),
        (2**17, {}, None),
    ],
)
def test_a_model_drafts_for_itself_only_if_memory_is_to_spare(heddle_toy, monkeypatch, spare, settings, expected):
    worker_config = resolve_model(
        Settings(model=str(heddle_toy), device="cpu", **settings), Cluster.from_environment(None)
    )
    monkeypatch.setattr(loader, "free_memory", lambda: weight_bytes(worker_config, 1, range(1)) + spare)
    assert loader.load(worker_config, ProcessGroup(RankPlacement(), "cpu"), lambda *_: None)[0].draft == expected


@pytest.mark.parametrize(
    ("form", "drafts_to_spare", "settings", "expected"),
    [
        ("avx2", 100, {}, True),
        ("avx2", 5, {}, False),
        ("avx2", 100, dict(threads=16), False),
        ("avx2", 100, dict(draft="off"), False),
        ("avx512", 100, {}, False),
    ],
)
def test_weights_are_unpacked_only_for_a_few_avx2_cores_with_a_self_draft_and_memory_to_spare(
    heddle_toy, monkeypatch, form, drafts_to_spare, settings, expected
):
    config = resolve_model(Settings(model=str(heddle_toy), device="cpu"), Cluster.from_environment(None))
    config = msgspec.structs.replace(config, **dict(threads=2) | settings)
    monkeypatch.setattr(cpu_backend, "FORM", next(each for each in FORMS if each.name == form))
    free = weight_bytes(config, 1, range(1)) + drafts_to_spare * draft_bytes(config, 1, range(1))
    planned = plan_memory(config, 1, Memory(range(1), free)).worker_config
    assert (planned.unpacks_weights, planned.draft) == (expected, settings.get("draft", "self"))
    assert 8 * planned.bytes_per_weight == (16 if expected else 10.5)


def test_unpacked_weights_change_no_bit_of_the_model_or_of_its_draft(tmp_path):
    toy_model(hidden_size=72, intermediate_size=101, mlp_bias=True, tie_word_embeddings=True).save_pretrained(tmp_path)
    packed, unpacked = (open_backend(tmp_path, draft="self", unpacks_weights=each) for each in (False, True))
    assert [set(each.recorder.packer.stored) for each in (packed, unpacked)] == [{10}, {16}]
    for rows, draft in (1, False), (16, False), (50, False), (3, True):
        span = 0, 0, random_tokens(rows)
        assert torch.equal(logits_of(packed, span, draft=draft), logits_of(unpacked, span, draft=draft))
