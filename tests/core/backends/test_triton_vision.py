"""Models that see, with their towers, on the Triton kernels. By default, the slow interpreter runs only one."""

import pytest
import torch
from msgspec.structs import replace
from seeing import Seeing, noise, prompt_images
from triton_cases import DELTA_NETS, INTERPRETED, cases, limit_of, typical_kl
from vision_models import VISION_MODELS

from heddle.core import loader
from heddle.core.backends.cuda.backend import TritonBackend
from heddle.core.backends.cuda.gpu import Gpu
from heddle.core.config import RankPlacement
from heddle.core.distributed.group import ProcessGroup
from heddle.core.weights.memory import tower_bytes
from heddle.core.weights.stamps import stamp_of
from support import TRITON_DEVICE, logits_from_ranks, open_backend, random_tokens

pytestmark = pytest.mark.triton

SIZES = [(24, 16)] if INTERPRETED else [(90, 50), (20, 77)]
PICTURES = [noise(*size) for size in SIZES]
QUESTION = "?" if INTERPRETED else 20 * "What is the difference? "


@pytest.mark.parametrize("family", cases(VISION_MODELS, default=["qwen3_vl"]))
def test_images_give_transformers_logits_with_the_same_bits_in_any_batch_and_ahead(tmp_path, family, monkeypatch):
    limit = limit_of(family)
    if INTERPRETED and family in DELTA_NETS:
        monkeypatch.setattr(Gpu, "dtype", torch.float32)
        limit = 1e-9
    toy = VISION_MODELS[family](tmp_path)
    prompt, _ = toy.asked(PICTURES, QUESTION)
    seeing = Seeing(tmp_path, "triton")
    seeing.ops.cache.pool.view(torch.int32).fill_(-1)  # NaN in every type of float
    seeing.ops.layout.image_rows.fill_(torch.nan)
    request = dict(new=3, logprobs_from=1, images=prompt_images(seeing.config, prompt, PICTURES))
    # The neighbour's placeholders then share steps with the image's rows.
    crowded = seeing.worker(ahead=True).add(1, random_tokens(2), 6).add(0, prompt, **request).run()
    crowded_rows = {tuple(row) for row in torch.cat(seeing._kept).tolist()}
    tokens, expected = toy.asked(PICTURES, QUESTION, crowded.tokens[0][:-1])
    found = seeing.prompt_logits(tokens, PICTURES)
    assert typical_kl(expected, found) <= limit
    assert {tuple(row) for row in found.tolist()} < crowded_rows


@pytest.mark.parametrize("family", cases(["qwen3_vl", "gemma3"]))
def test_every_rank_gets_the_rows_of_rank_0s_tower(tmp_path, family):
    tokens, expected = VISION_MODELS[family](tmp_path).asked(PICTURES, QUESTION)
    whole, chunked = logits_from_ranks([tmp_path], tokens, 2, "triton", script="seeing_rank.py", sizes=SIZES)
    assert typical_kl(expected, whole) <= limit_of(family)
    assert torch.equal(whole, chunked)


def test_the_kv_cache_leaves_room_for_a_tower_that_is_loaded_after_it(tmp_path, monkeypatch):
    VISION_MODELS["gemma3"](tmp_path)
    config = open_backend(tmp_path, "reference", sees=True).worker_config
    spare = 100 * TritonBackend.page_bytes(config.model, 0, 1)
    free_bytes = iter([2**40, loader.CUDA_GRAPH_RESERVE + tower_bytes(config.model, range(1)) + spare])
    monkeypatch.setattr(loader, "_free_bytes", lambda _: next(free_bytes))
    config = replace(config, backend="triton", cache_pages=1000, stamp=stamp_of(config))
    _, capacity = loader.load(config, ProcessGroup(RankPlacement(), TRITON_DEVICE), lambda *_: None)
    assert capacity.pages == 100
