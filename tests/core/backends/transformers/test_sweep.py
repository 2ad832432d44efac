"""Every type of causal language model in the installed transformers is served rightly, or is refused."""

import itertools
import random
import re

import pytest
import torch
from exact_backend import ExactBackend
from small_models import POSITIONS, small_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from heddle.core import loader
from heddle.core.backends.transformers.own_cache import _tensors_in
from heddle.core.backends.transformers.packed import PackedWeight
from heddle.core.backends.transformers.stored import could_be_packed
from heddle.core.errors import StartError
from support import logits_of, open_backend

ALL_TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# These also see, and have no class for their text alone.
_MULTIMODAL = """aria aya_vision chameleon cohere2_vision cohere_compass cosmos3_omni deepseek_vl deepseek_vl_hybrid
    exaone4_5 glm46v glm4v glm4v_moe glm5_next glm_ocr granite_docling hyperclovax_vision_v2 idefics2 idefics3
    inkling2 inkling2_loop internvl kimi_k25 lfm2_vl lfm3_vl lighton_ocr llava llava_next llava_next_video
    llava_onevision llava_onevision1_5 minicpm_ocr minicpmv4_6 minicpmv4_7 minimax_m3_vl mistral3 mistral4
    mistral_large4 molmo2 molmo3 muse_glimmer ovis2 ovis2_5 paddleocr_vl paligemma pp_chart2table qianfan_ocr
    qwen2_5_vl qwen2_vl qwen3_vl qwen3_vl_moe smolvlm step3p7 video_llama_3 video_llava vipllava"""
MULTIMODAL = _MULTIMODAL.split()
# transformers itself does not generate from text with these.
CANNOT_GENERATE = {
    "blt": "its config lacks what generate makes a cache from",
    "gemma3n": "its vision tower needs timm; gemma3n_text is its text model",
    "gemma4_assistant": "it drafts from another model's hidden states",
    "gemma4_unified_assistant": "it drafts from another model's hidden states",
    "musicgen": "it writes audio",
    "musicgen_melody": "it writes audio",
}
REFUSED = dict.fromkeys(["cpmant", "prophetnet", "xlnet"], "since a token's logits depend on the tokens after it")
REFUSED["emu3"] = "lacks the tensor lm_head.weight"  # its class for text does not load the whole model's files
REFUSED["unlimited_ocr"] = "its attention depends on where the prompt ends"
WHOLE_PROMPTS = {"falcon_mamba", "jamba", "mamba", "zamba"}
NO_CACHE = {"openai-gpt", "paligemma", "recurrent_gemma", "reformer", "xlm"}
NO_CACHE |= {"camembert", "data2vec-text", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"}
WITH_FLOAT_MATRICES = {"dbrx", "reformer", "zamba"}
IN_EVERY_RUN = {"deepseek_v4", "doge", "qwen4_moe", "recurrent_gemma", "rwkv", "apertus1p5_text"}

TEXT_TOKENS = 250
PADDING = 1
STARTS = [0, 1, 2, 3, 22, 23, 24, 25, 47, 48, 49, 63, 64, 65, 96, 97, 127, 128, 129]  # around windows and blocks
OTHER_PROMPT = 37


def generates(model):
    return model.generate(input_ids=torch.arange(5, 45)[None], min_new_tokens=3, max_new_tokens=3, do_sample=False)


def distinct_tokens(count, seed):
    """Equal ones would tie in a sparse attention's choice of keys."""
    return random.Random(seed).sample(range(PADDING + 1, TEXT_TOKENS), count)


def two_sequences(context):
    """Each one's tokens and chunks. One goes up to the context, or beyond a limit that was missed. One decodes."""
    length = min(context, POSITIONS + 10)
    bounds = [*STARTS, *range(length - 3, length + 1)]
    tokens = distinct_tokens(length, seed=0)
    if length >= POSITIONS:  # padding takes no position in some models, and would hide a context that is too long
        tokens[100] = PADDING
    other_bounds = [0, *range(OTHER_PROMPT, OTHER_PROMPT + len(bounds) - 1)]
    other = distinct_tokens(other_bounds[-1], seed=1)
    return [(tokens, list(itertools.pairwise(bounds))), (other, list(itertools.pairwise(other_bounds)))]


@torch.no_grad()
def expected_rows(model, sequences, has_cache):
    """In the order of the steps. Without a cache, `generate` too makes a pass over the tokens so far."""

    def whole(tokens):
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]

    by_sequence = []
    for tokens, chunks in sequences:
        logits = whole(tokens)
        by_sequence.append([(logits if has_cache else whole(tokens[:stop]))[start:stop] for start, stop in chunks])
    return torch.cat([rows for step in zip(*by_sequence, strict=True) for rows in step])


def errors(backend, sequences, expected):
    """Of each row, as a share of its spread."""
    rows = []
    for step in range(len(sequences[0][1])):
        spans = [
            (slot, chunks[step][0], tokens[slice(*chunks[step])]) for slot, (tokens, chunks) in enumerate(sequences)
        ]
        rows.append(logits_of(backend, *spans))
        check_memory(backend)
    actual = torch.cat(rows)
    assert actual.shape[1] == backend._config.vocab_size
    assert (actual[:, expected.shape[1] :] < -1000).all()
    return (actual[:, :TEXT_TOKENS] - expected[:, :TEXT_TOKENS]).norm(dim=1) / expected[:, :TEXT_TOKENS].norm(dim=1)


def check_memory(backend):
    own = backend._config.own_cache
    for sequence in backend._steps._sequences.values() if own else ():
        storages = (tensor.untyped_storage() for tensor in _tensors_in(sequence.cache, set()))
        taken = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        assert taken <= own.state_bytes + len(sequence.tokens) * own.token_bytes


def float_matrices(model):
    """Tables of positions are small, and the towers of other modalities are never used."""
    return [
        name
        for name, weight in model.named_parameters()
        if (weight.loaded.unpacked is not None if isinstance(weight, PackedWeight) else could_be_packed(weight.shape))
        and not re.search("position|wpe|vis|image|audio|projector|connector|video|vqmodel", name)
    ]


def swept(model_types):
    return [pytest.param(each, marks=() if each in IN_EVERY_RUN else pytest.mark.full) for each in model_types]


@pytest.mark.parametrize("model_type", swept(sorted({*ALL_TYPES, *MULTIMODAL} - {*CANNOT_GENERATE} - {*REFUSED})))
def test_a_type_matches_transformers(tmp_path, monkeypatch, model_type):
    model = small_model(model_type)
    model.save_pretrained(tmp_path)
    generates(model)
    backend = open_backend(tmp_path, "transformers", threads=1, quantize="int16")
    assert ("in one pass" in backend.arithmetic) == (model_type in WHOLE_PROMPTS)
    assert ("no cache" in backend.arithmetic) == (model_type in NO_CACHE)
    sequences = two_sequences(backend._config.context)
    expected = expected_rows(model, sequences, has_cache=model_type not in NO_CACHE)
    assert errors(backend, sequences, expected).median() < 0.05  # rounding sends some tokens to other experts and keys
    assert bool(float_matrices(backend._model)) == (model_type in WITH_FLOAT_MATRICES), float_matrices(backend._model)

    monkeypatch.setattr(loader, "backend_class_of", lambda config: ExactBackend)
    exact = open_backend(tmp_path, "transformers")
    assert errors(exact, sequences, expected).max() < 1e-3
    logits_of(exact, (2, 0, sequences[0][0]))
    check_memory(exact)


@pytest.mark.parametrize("model_type", swept(REFUSED))
def test_a_type_is_refused(tmp_path, model_type):
    model = small_model(model_type)
    model.save_pretrained(tmp_path)
    generates(model)
    with pytest.raises(StartError, match=REFUSED[model_type]):
        open_backend(tmp_path, "transformers", threads=1)


@pytest.mark.parametrize("model_type", swept(CANNOT_GENERATE))
def test_transformers_itself_does_not_generate_with_a_type(model_type):
    with pytest.raises(Exception):  # noqa: B017
        generates(small_model(model_type))


def test_at_least_95_percent_of_the_types_are_served():
    assert len(REFUSED) <= 0.05 * (len(ALL_TYPES) - len(CANNOT_GENERATE))
