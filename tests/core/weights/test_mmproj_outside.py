"""llama.cpp runs the mmproj files that our tests write, so those are laid out as its own converter's are."""

import base64
import subprocess

import pytest
import torch
import transformers
from gguf_programs import llama_cpps_logprobs
from mmproj_layouts import TOYS, write_pair
from seeing import Seeing, drawn, file_of, noise, one_tile_smolvlm
from vision_models import QUESTION, VisionToy

from support import mean_kl, prepared

pytestmark = pytest.mark.full
MARKER = "<__media__>"
# Sizes at which neither program scales the image or the table of positions, since they do that differently.
SIZES = {"qwen2": (64, 32), "qwen3": (24, 24), "gemma3": (32, 32), "gemma4": (240, 168), "mistral3": (48, 32)}
# llama.cpp takes more for granted about a model's shape than transformers does.
_EVEN_AXES = dict(rope_parameters=dict(rope_type="default", rope_theta=100.0, mrope_section=[6, 5, 5]))
_SQUARE_STATE = dict(linear_key_head_dim=32, linear_value_head_dim=32, num_hidden_layers=2)
_SQUARE_STATE["layer_types"] = ["linear_attention", "full_attention"]
_PAIRS = dict(num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, num_kv_shared_layers=2)
# In its Gemma 4 an image's tokens always attend both ways, though only within the window.
_TWO_WAY = dict(use_bidirectional_attention="vision", sliding_window=512)
AS_IN_LLAMA_CPP = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _EVEN_AXES),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _SQUARE_STATE),
    "gemma4_small": _PAIRS | _TWO_WAY,
    "gemma4_large": _TWO_WAY,
}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("LLAMA_MEDIA_MARKER", MARKER)
    monkeypatch.setenv("MKL_NUM_THREADS", "1")


def flags_for(file):
    return "--mmproj", next(file.parent.glob("mmproj-*")), "-c", "512", "--no-warmup"


@pytest.mark.parametrize("name", [name for name in TOYS if name != "idefics3"])
def test_llama_cpp_computes_the_sources_logits_from_the_files_that_we_test_with(conda, tmp_path, name):
    toy = TOYS[name](tmp_path / "source", **AS_IN_LLAMA_CPP.get(name, {}))
    if name == "qwen2_5_vl":
        toy.model.config.vision_config.window_size = toy.model.model.visual.window_size = 112
    if "gemma4" in name:  # some builds put the norm after the projection, so this one keeps the root mean square
        weight = toy.model.model.embed_vision.embedding_projection.weight.data
        weight.copy_(torch.linalg.qr(weight).Q * (weight.shape[0] / weight.shape[1]) ** 0.5)
    file = write_pair(toy, tmp_path / "gguf")
    picture = noise(*next(size for prefix, size in SIZES.items() if name.startswith(prefix)))
    chat = [{"role": "user", "content": (f"\n\n{MARKER}\n\n" if name == "gemma3" else MARKER) + QUESTION}]
    text = toy.processor.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = {"prompt_string": text, "multimodal_data": [base64.b64encode(file_of(picture)).decode()]}
    theirs = llama_cpps_logprobs(conda("llama.cpp"), file, prompt, *flags_for(file))

    def error(picture):
        expected = toy.asked([picture])[1][-1].log_softmax(0)
        return max(abs(expected[token].item() - logprob) for token, logprob in theirs.items())

    assert error(picture) < error(noise(*picture.size, seed=1)) / 10


def test_smolvlm_reads_a_word_from_the_same_files_in_llama_cpp_and_in_heddle(conda, tmp_path):
    """llama.cpp encodes an image of one tile twice, so only the words are compared with it."""
    source = one_tile_smolvlm(tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    smolvlm = VisionToy(model, transformers.AutoProcessor.from_pretrained(source, backend="pil"))
    smolvlm.processor.image_processor.size = {"longest_edge": 512}
    file = write_pair(smolvlm, tmp_path / "gguf")
    picture, question = drawn("HONEY").resize((512, 512)), "What word is written here?"
    picture.save(tmp_path / "word.png")
    command = [conda("llama.cpp") / "llama-mtmd-cli", "-m", file, *flags_for(file), "--image", tmp_path / "word.png"]
    command += ["-p", question, "-n", "4", "--temp", "0", "-t", "1", "--offline"]
    theirs = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "honey" in theirs.lower()
    answer = smolvlm.processor.tokenizer.encode(f" {theirs.split()[0]}")
    tokens, expected = smolvlm.asked([picture], question, answer[:-1])
    found = Seeing(prepared(file)).prompt_logits(tokens, [picture])
    assert found[-len(answer) :].argmax(1).tolist() == answer
    assert mean_kl(expected, found) < 3e-4
