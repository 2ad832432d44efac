"""The hybrid families' files, as they are published."""

import json
import math

import hybrid_models
import pytest
import torch
from hybrid_models import HYBRIDS, as_if_trained
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from writers import write_quantized

from heddle.core.errors import StartError
from heddle.core.models.hf_config import read_model_config
from support import expected_logits, logits_of, mean_kl, open_backend, random_tokens, write_adapter

TOKENS = random_tokens(40, vocab_size=250)
QWEN_VISION = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=1, out_hidden_size=64)
LFM2_VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
PROJECTIONS = "_proj", "in_proj_qkv", "in_proj_z", "in_proj_qkvz", "w1", "w2", "w3"


def edit_config(folder, without=(), **fields):
    file = folder / "config.json"
    kept = {key: value for key, value in json.loads(file.read_text()).items() if key not in without}
    file.write_text(json.dumps(kept | fields))


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(file).items()})
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)


def assert_serves(folder, model, adapters=()):
    backend = open_backend(folder, "reference", adapters=[str(each) for each in adapters])
    actual = logits_of(backend, (0, 0, TOKENS), adapters=range(len(adapters)))
    assert mean_kl(expected_logits(model, TOKENS), actual) <= 1e-9


def with_vision(folder, family):
    parent, vision = ("lfm2_vl", LFM2_VISION) if family == "lfm2" else (family, QWEN_VISION)
    text = HYBRIDS[family](folder).config
    config = AutoConfig.for_model(
        parent, text_config=text.to_dict(), vision_config=dict(vision), tie_word_embeddings=text.tie_word_embeddings
    )
    model = as_if_trained(AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "lfm2"])
def test_a_model_that_also_sees_images_and_predicts_several_tokens_serves_its_text(tmp_path, family):
    model = with_vision(tmp_path, family)
    mtp = "mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight"
    edit_tensors(tmp_path, lambda tensors: tensors | dict.fromkeys(mtp, torch.ones(2, 2)))
    assert_serves(tmp_path, model)


def test_a_fine_tune_may_have_the_nested_names_that_early_releases_of_transformers_5_saved(tmp_path):
    model = with_vision(tmp_path, "qwen3_5")

    def nested(name):
        name = name.replace("language_model.", "language_model." * 3)
        return name.replace("model.visual.", "model.language_model.visual.")

    edit_tensors(tmp_path, lambda tensors: {nested(name): tensor for name, tensor in tensors.items()})
    assert_serves(tmp_path, model)


def test_an_adapter_that_was_trained_on_the_whole_multimodal_model_is_served(tmp_path):
    model = with_vision(tmp_path, "qwen3_5")
    adapted = write_adapter(model, tmp_path / "lora", dict(r=2, target_modules="all-linear"))
    assert_serves(tmp_path, adapted, [tmp_path / "lora"])


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next", "lfm2_moe", "nemotron_h_latent_moe"])
def test_experts_may_be_stacked_in_one_tensor(tmp_path, family):
    model = HYBRIDS[family](tmp_path)
    assert any(".experts.0." in name for name in load_file(tmp_path / "model.safetensors"))
    edit_tensors(tmp_path, lambda _: model.state_dict())
    assert_serves(tmp_path, model)


@pytest.mark.parametrize(
    "layers",
    [dict(hybrid_override_pattern="MEM*E"), dict(layers_block_type=["mamba", "moe", "mamba", "attention", "moe"])],
)
def test_nemotron_is_served_with_nvidias_own_names_and_config(tmp_path, layers):
    model = hybrid_models.nemotron_h_moe(tmp_path)
    assert "backbone.embeddings.weight" in load_file(tmp_path / "model.safetensors")
    code = dict(
        AutoConfig="configuration_nemotron_h.NemotronHConfig",
        AutoModelForCausalLM="modeling_nemotron_h.NemotronHForCausalLM",
    )
    unused = dict(rope_theta=10000, partial_rotary_factor=1.0, norm_eps=1e-5, num_hidden_layers=5)
    mtp = dict(num_nextn_predict_layers=1, mtp_hybrid_override_pattern="*E")
    fields = dict(auto_map=code, time_step_limit=[0.0, math.inf]) | layers | unused | mtp
    edit_config(tmp_path, without=["layers_block_type", "mtp_layers_block_type"], **fields)
    edit_tensors(tmp_path, lambda tensors: tensors | {"mtp.layers.0.mixer.q_proj.weight": torch.ones(2, 2)})
    assert_serves(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen3_next", dict(rope_theta=1e4, rope_scaling=None, partial_rotary_factor=0.25, full_attention_interval=3)),
        ("lfm2", dict(rope_theta=1e4, theta=1e4, full_attn_idxs=[2], block_ff_dim=130, intermediate_size=1)),
    ],
)
def test_a_config_from_before_layer_types_and_rope_parameters_is_served(tmp_path, family, fields):
    model = HYBRIDS[family](tmp_path, rope_parameters=dict(rope_type="default", rope_theta=1e4))
    edit_config(tmp_path, without=["layer_types", "rope_parameters"], **fields)
    assert_serves(tmp_path, model)


def test_attention_may_go_without_its_gate_as_in_vllm(tmp_path):
    """transformers always has the gate. With weights of zero it halves the heads' outputs."""
    model = hybrid_models.qwen3_5(tmp_path)
    attention = model.model.layers[2].self_attn
    queries, gates = attention.q_proj.weight.data.view(4, 2, 32, -1).unbind(1)
    gates.zero_()
    ungated = {
        "model.layers.2.self_attn.q_proj.weight": queries.flatten(0, 1),
        "model.layers.2.self_attn.o_proj.weight": attention.o_proj.weight.data / 2,
    }
    edit_tensors(tmp_path, lambda tensors: {name.replace("language_model.", ""): tensors[name] for name in tensors})
    edit_tensors(tmp_path, lambda tensors: tensors | ungated)
    edit_config(tmp_path, attn_output_gate=False, output_gate_type="swish")
    assert_serves(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("qwen3_5", "awq"),
        pytest.param("qwen3_next", "gptq", marks=pytest.mark.full),
        pytest.param("lfm2", "compressed", marks=pytest.mark.full),
        pytest.param("nemotron_h", "gptq_v2", marks=pytest.mark.full),
    ],
)
def test_a_fused_matrix_that_is_quantized_stays_so_when_it_is_split(tmp_path, family, kind):
    model = HYBRIDS[family](tmp_path, num_experts=0, mamba_num_heads=24, n_groups=2)
    write_quantized(model, tmp_path, kind, shuffled=kind == "gptq", modules=PROJECTIONS)
    assert_serves(tmp_path, model)
    backend = open_backend(tmp_path, threads=1)
    assert mean_kl(expected_logits(model, TOKENS), logits_of(backend, (0, 0, TOKENS))) <= 1e-4
    quantized = sum(module.weight.numel() for name, module in model.named_modules() if name.endswith(PROJECTIONS))
    assert backend.recorder.packer.stored[4] == quantized


@pytest.mark.parametrize(
    ("model_type", "fields", "cause"),
    [
        ("qwen3_5_text", dict(output_gate_type="sigmoid"), "output_gate_type to 'sigmoid'"),
        ("qwen3_5_text", dict(hidden_act="gelu"), "hidden_act to 'gelu'"),
        ("qwen3_5_text", dict(linear_num_key_heads=5), "not a multiple of linear_num_key_heads"),
        ("qwen3_5_text", dict(linear_conv_kernel_dim=0), "linear_conv_kernel_dim is 0"),
        ("qwen3_5_moe_text", dict(norm_topk_prob=False), "norm_topk_prob to False"),
        ("qwen3_5_moe_text", dict(mlp_only_layers=[0]), "mlp_only_layers"),
        ("qwen3_next", dict(layer_scale=True), "layer_scale to True"),
        ("qwen3_next", dict(use_sliding_window=True), "use_sliding_window to True"),
        ("lfm2", dict(num_hidden_layers=1, layer_types=["sliding_attention"], sliding_window=9), "'sliding_attention'"),
        ("lfm2", dict(block_use_swiglu=False), "block_use_swiglu to False"),
        ("lfm2", dict(use_pos_enc=False), "use_pos_enc to False"),
        ("lfm2", dict(theta=1e4), "theta to 10000"),
        ("lfm2", dict(block_norm_eps=0.1), "block_norm_eps to 0.1"),
        ("lfm2_moe", {}, "no layer_types"),
        ("nemotron_h", dict(sliding_window=128), "sliding_window to 128"),
        ("nemotron_h", dict(mamba_hidden_act="relu"), "mamba_hidden_act to 'relu'"),
        ("nemotron_h", dict(attention_bias=True), "attention_bias to True"),
        ("nemotron_h", dict(mamba_proj_bias=True), "mamba_proj_bias"),
        ("nemotron_h", dict(n_shared_experts=2), "n_shared_experts to 2"),
        ("nemotron_h", dict(n_groups=7), "not a multiple of n_groups"),
        ("nemotron_h", dict(time_step_limit=[0.1]), "time_step_limit"),
        ("nemotron_h", dict(moe_latent_size=64, mlp_bias=True), "moe_latent_size and mlp_bias"),
        ("nemotron_h", dict(hybrid_override_pattern="-E"), "neither Mamba2 nor attention"),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(tmp_path, model_type, fields, cause):
    (tmp_path / "config.json").write_text(json.dumps(dict(model_type=model_type, **fields)))
    with pytest.raises(StartError, match=cause):
        read_model_config(tmp_path)
