"""Each family on the Triton kernels, against transformers. By default, the slow interpreter runs only a few."""

import functools
import itertools

import pytest
import torch
from family_models import FAMILY_MODELS, WINDOW
from hybrid_models import HYBRIDS
from triton_cases import DELTA_NETS, INTERPRETED, cases, limit_of, typical_kl

from heddle.core.backends.cuda.gpu import Gpu
from support import (
    expected_logits,
    logits_from_ranks,
    logits_of,
    mean_kl,
    open_backend,
    random_tokens,
    write_adapter,
)

pytestmark = pytest.mark.triton

# A state would carry a route that rounding has changed on to all later tokens, so a hybrid's tokens take every expert.
MODELS = FAMILY_MODELS | {name: functools.partial(write, num_experts_per_tok=6) for name, write in HYBRIDS.items()}


@pytest.mark.parametrize("family", cases(MODELS, default=["gemma4_small", "gpt_oss", "deepseek_v3", "qwen3_5"]))
def test_a_family_matches_transformers_past_its_window_with_the_same_bits_in_any_batch(tmp_path, family, monkeypatch):
    limit = limit_of(family)
    if INTERPRETED and family in DELTA_NETS:
        monkeypatch.setattr(Gpu, "dtype", torch.float32)
        limit = 1e-9
    tokens = random_tokens((12 if family in HYBRIDS else WINDOW + 12) if INTERPRETED else 900)
    bounds = [0, len(tokens) - 2, len(tokens) - 1] if INTERPRETED else [0, 1, 55, 300, 301, 899]
    expected = expected_logits(MODELS[family](tmp_path), tokens)
    backend = open_backend(tmp_path, "triton")
    backend.ops.cache.pool.view(torch.int32).fill_(-1)  # NaN in every type of float
    whole = logits_of(backend, (0, 0, tokens))
    assert typical_kl(expected, whole) <= limit
    for start, stop in itertools.pairwise([*bounds, len(tokens)]):
        beside_another = logits_of(backend, (1, 0, [5]), (2, start, tokens[start:stop]))[1:]
        assert torch.equal(beside_another, whole[start:stop])


@pytest.mark.parametrize("ranks", cases([2, 3]))
def test_each_family_matches_transformers_on_several_ranks(tmp_path, ranks):
    tokens = random_tokens(4 if INTERPRETED else 60)
    windows = {family: dict(sliding_window=2) for family in MODELS if family.startswith(("gemma", "gpt_oss"))}
    models = [write(tmp_path / family, **windows.get(family, {})) for family, write in MODELS.items()]
    results = logits_from_ranks([tmp_path / family for family in MODELS], tokens, ranks, "triton")
    for family, model, (whole, chunked) in zip(MODELS, models, results, strict=True):
        assert typical_kl(expected_logits(model, tokens), whole) <= limit_of(family), family
        assert torch.equal(whole, chunked), family


@pytest.mark.parametrize("family", cases(["gemma4_small", "gpt_oss", "glm4_moe", "qwen3_5", "lfm2"]))
def test_a_lora_adapter_matches_peft_beside_a_sequence_without_it(tmp_path, family):
    model = MODELS[family](tmp_path)
    tokens = random_tokens(4 if INTERPRETED else 100)
    plain = expected_logits(model, tokens)
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    lora = dict(r=4, target_modules=[name for name in linear if name != "lm_head"])
    adapted = expected_logits(write_adapter(model, tmp_path / "lora", lora), tokens)
    assert mean_kl(plain, adapted) > 0.003
    backend = open_backend(tmp_path, "triton", adapters=[str(tmp_path / "lora")])
    actual = logits_of(backend, (0, 0, tokens), (1, 0, tokens), adapters=[0, -1])
    assert typical_kl(torch.cat([adapted, plain]), actual) <= limit_of(family)
