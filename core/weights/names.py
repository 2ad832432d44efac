"""Renames a checkpoint's tensors to the names that the decoder and the encoder load."""

from heddle.core.models.config import ModelConfig
from heddle.core.models.families import DECODERS, ENCODERS
from heddle.core.weights.files import Tensors
from heddle.core.weights.transforms import RenameRules, deinterleave_rope, renamed

__all__ = ["RenameRules", "deinterleave_rope", "renamed", "standardized"]

_DECODER_RULES: RenameRules = {
    r"rotary_emb\.inv_freq$": None,  # RoPE's frequencies follow from the config
    r"^(model\.)?(vision_tower|multi_modal_projector)\.": None,  # only the text model is served
    r"^language_model\.": "",
    r"^model\.language_model\.": "model.",
}
_ENCODER_RULES: RenameRules = {
    r"\.position_ids$": None,
    r"^(cls|lm_head|vocab_\w+)\.": None,  # heads for pretraining
    r"^(bert|roberta|distilbert)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}


def standardized(tensors: Tensors, config: ModelConfig) -> Tensors:
    """The tensors of a checkpoint or a LoRA adapter, under the names that the layers load."""
    if config.is_encoder:
        return renamed(renamed(tensors, _ENCODER_RULES), ENCODERS[config.family].tensor_names)
    family = DECODERS[config.family]
    tensors = renamed(renamed(tensors, _DECODER_RULES), family.tensor_names)
    family.split_tensors(tensors, config)
    return tensors
