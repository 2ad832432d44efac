"""Reads a GGUF file as the checkpoint that it was converted from: transformers' config, and the published tensors.

Each key means what it means to llama.cpp. `architectures/` undoes what the converter did to each kind of model.
"""

from heddle.core.weights.formats.gguf.configs import json_files
from heddle.core.weights.formats.gguf.tensors import stored_types, survey
from heddle.core.weights.formats.gguf.weights import open_tensors

__all__ = ["json_files", "open_tensors", "stored_types", "survey"]
