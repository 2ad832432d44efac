"""A file that is cut off or damaged loads, or gets an error that names it. No other exception escapes."""

import random

import gguf
import pytest
from gguf_models import source_model, source_tokenizer
from safetensors.torch import load_file, save_file
from scaled_formats import edit_config, random_mxfp4
from writers import write_gguf

from heddle.core.errors import StartError
from support import open_backend, prepared


def write_gguf_file(folder, name):
    """Returns the file, and where its header ends."""
    file = write_gguf(source_model(name), source_tokenizer(), folder / "model.gguf", "Q8_0")
    return file, gguf.GGUFReader(file).data_offset


def gpt_oss_tensors(folder):
    source_model("gpt-oss").save_pretrained(folder)
    edit_config(folder, quantization_config=dict(quant_method="mxfp4"))
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"], _ = random_mxfp4(*tensors.pop(name).mT.shape)
    return tensors


def test_a_gguf_file_that_is_cut_off_anywhere_is_refused(tmp_path):
    file, header_size = write_gguf_file(tmp_path, "qwen3.5 moe")
    whole = file.read_bytes()
    for size in 0, 3, 30, header_size // 2, header_size - 40, header_size, len(whole) // 2, len(whole) - 40:
        file.write_bytes(whole[:size])
        with pytest.raises(StartError, match=r"model\.gguf is missing, cut off or damaged"):
            prepared(file)


def test_an_mxfp4_checkpoint_that_is_cut_off_anywhere_is_refused(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file(gpt_oss_tensors(tmp_path), file)
    whole = file.read_bytes()
    for size in 0, 5, 300, len(whole) // 2, len(whole) - 1:
        file.write_bytes(whole[:size])
        with pytest.raises(StartError, match=r"model\.safetensors is missing, cut off or damaged"):
            open_backend(tmp_path, "reference")


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("blocks", None),
        ("scales", None),
        ("blocks", lambda tensor: tensor[:2]),
        ("blocks", lambda tensor: tensor[:, :32]),
        ("blocks", lambda tensor: tensor[..., :8]),
        ("scales", lambda tensor: tensor[..., :1]),
        ("scales", lambda tensor: tensor.float()),
        ("bias", lambda tensor: tensor[:2]),
    ],
)
def test_a_stack_of_experts_with_a_missing_or_misshapen_part_is_refused(tmp_path, suffix, damage):
    tensors = gpt_oss_tensors(tmp_path)
    name = f"model.layers.1.mlp.experts.gate_up_proj_{suffix}"
    tensor = tensors.pop(name)
    save_file(tensors | ({name: damage(tensor).contiguous()} if damage else {}), tmp_path / "model.safetensors")
    with pytest.raises(StartError, match=r"layers\.1\.mlp\.experts\."):
        open_backend(tmp_path, "reference")


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3.5 moe", "gemma 4 e2b", "gpt-oss", "deepseek v3", "nemotron 3 nano"])
def test_a_changed_byte_in_a_gguf_header_raises_nothing_but_a_start_error(tmp_path, monkeypatch, name):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    file, header_size = write_gguf_file(tmp_path, name)
    whole = file.read_bytes()
    first_key = whole.rindex(b"tokenizer.")  # the vocabulary comes before, and would take most of the changes
    generator = random.Random(0)
    refused = 0
    for _ in range(30):
        damaged = bytearray(whole)
        place = generator.randrange(generator.choice([0, first_key, first_key]), header_size)
        damaged[place] ^= 1 << generator.randrange(8)
        file.write_bytes(damaged)
        try:
            open_backend(prepared(file), "reference")
        except StartError:
            refused += 1
    assert refused > 10
