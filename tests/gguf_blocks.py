"""Random matrices in GGUF's quantized types, most of which the gguf package can read but cannot write."""

import gguf
import numpy as np
import torch

LOW_BIT_TYPES = [kind.name for kind in gguf.GGMLQuantizationType if kind.name.startswith(("IQ", "TQ", "NVFP4"))]


def random_blocks(kind, *shape, peaks=(0.03, 0.12)):
    """The bytes, their type and the weights that they mean. Each block's largest weight lies between the `peaks`."""
    ggml_type = gguf.GGMLQuantizationType[kind]
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    generator = np.random.default_rng([ggml_type, *shape])
    candidates = generator.integers(256, size=(4096, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(candidates, ggml_type)).max(1)
    usable = candidates[(peaks[0] < sizes) & (sizes < peaks[1])] if kind != "NVFP4" else _nvfp4(candidates, peaks)
    data = generator.choice(usable, (*shape[:-1], shape[-1] // block_weights)).reshape(*shape[:-1], -1)
    return data, ggml_type, torch.from_numpy(gguf.dequantize(data, ggml_type))


def _nvfp4(blocks, peaks):
    """Four random scales would hardly ever suit."""
    low, high = gguf.quants.NVFP4.fp32_to_ue4m3(np.array(peaks) / 6)
    blocks[:, :4] = low + blocks[:, :4] % (high - low)
    return blocks
