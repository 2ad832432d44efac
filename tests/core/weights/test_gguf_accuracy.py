"""On quantized files of a trained model, Heddle is at least as close to the exact weights as llama.cpp is."""

import channels
import pytest
import torch
from gguf_accuracy import exact_logits, quantized, widened
from gguf_programs import WITHOUT_BLAS, perplexitys_logprobs
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import SMOL, downloaded, expected_logits, logits_of, mean_kl, open_backend, prepared

pytestmark = pytest.mark.full
CONTEXT = 128
FACTOR = 16  # of the outlier channels. At 1,024, K-quants ruin the model
USABLE_KL = 0.5  # of a file from its source. Beyond it, quantizing has ruined the model and the comparison says little
OUTLIERS = {
    "none": [],
    "norms": [channels.norms],
    "projections": [channels.up_and_down, channels.values_and_output],
}


@pytest.mark.parametrize(
    ("kind", "has_k_quants", "outliers"),
    [
        ("Q4_K_M", True, "norms"),
        ("Q4_K_M", False, "none"),  # mostly Q5_0
        ("Q4_0", False, "projections"),
        ("Q8_0", False, "norms"),
    ],
)
def test_a_quantized_file_is_no_further_from_its_exact_weights_than_in_llama_cpp(
    conda, tmp_path, kind, has_k_quants, outliers
):
    programs = conda("llama.cpp")
    folder = downloaded(SMOL)
    source = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for change in OUTLIERS[outliers]:
        change(source, FACTOR)
    model = widened(source) if has_k_quants else source
    file = quantized(programs, model, AutoTokenizer.from_pretrained(folder), tmp_path / "a.gguf", kind)

    tokens, theirs = perplexitys_logprobs(programs / "llama-perplexity", file, *WITHOUT_BLAS, context=CONTEXT)
    scored = slice(-len(theirs), None)
    exact = exact_logits(file, tokens)[scored]
    ours = logits_of(open_backend(prepared(file), threads=1), (0, 0, tokens))[scored]
    assert mean_kl(expected_logits(source, tokens)[scored], exact) < USABLE_KL
    assert mean_kl(exact, ours) <= mean_kl(exact, theirs)
