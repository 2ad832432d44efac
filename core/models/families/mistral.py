"""Mistral: Llama with no biases, and a sliding window if the config has one. GGUF files call it llama."""

from heddle.core.models.families.base import DecoderFamily

FAMILY = DecoderFamily()
