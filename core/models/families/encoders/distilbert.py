"""DistilBERT: BERT with no token types, and with names of its own for config fields and tensors."""

from heddle.core.models.config import MLPConfig
from heddle.core.models.families.base import EncoderFamily, HFConfig, activation_named

TENSOR_NAMES: dict[str, str | None] = {
    r"^transformer\.": "encoder.",
    r"\.q_lin\.": ".self.query.",
    r"\.k_lin\.": ".self.key.",
    r"\.v_lin\.": ".self.value.",
    r"\.out_lin\.": ".output.dense.",
    r"\.sa_layer_norm\.": ".attention.output.LayerNorm.",
    r"\.ffn\.lin1\.": ".intermediate.dense.",
    r"\.ffn\.lin2\.": ".output.dense.",
    r"\.output_layer_norm\.": ".output.LayerNorm.",
}


def mlp(hf_config: HFConfig) -> MLPConfig:
    return MLPConfig(
        width=hf_config.hidden_dim, activation=activation_named(hf_config.activation), gated=False, bias=True
    )


FAMILY = EncoderFamily(mlp=mlp, norm_eps=lambda hf_config: 1e-12, tensor_names=TENSOR_NAMES)
