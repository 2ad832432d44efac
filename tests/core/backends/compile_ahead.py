"""`compile_ahead.py CAPABILITY DTYPE` compiles all that the Triton back end launches on a GPU, without having one.

It prints a line of JSON for each compiled kernel.
"""

import json
import os
import sys
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from heddle.core.backends.base import Capacity
from heddle.core.backends.cuda import attention, backend, linear, routing, rowwise, sampler, tiles
from heddle.core.backends.cuda.matrix import Matrix
from heddle.core.config import RankPlacement
from heddle.core.distributed.group import ProcessGroup
from heddle.core.models.config import ModelConfig, MoEConfig, PoolerConfig, RopeConfig
from heddle.core.weights.random import RandomWeights
from heddle.core.weights.source import Weights

# The shared memory of one program, from the table of compute capabilities in NVIDIA's CUDA programming guide.
SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}
LLAMA_8B = dict(hidden=4096, intermediate_size=14336, heads=32, kv_heads=8, head_dim=128, vocab_size=128256)

capability = int(sys.argv[1])
dtype = getattr(torch, sys.argv[2])
target = GPUTarget("cuda", capability, 32)
driver = dict(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
triton.runtime.driver.set_active(types.SimpleNamespace(**driver))


class AbsentGpu(backend.Gpu):
    def __init__(self, device):
        super().__init__(device)
        self.dtype = dtype
        self.sm_count = 132
        self.generation = capability // 10
        self.shared_bytes = SHARED_KIB[capability] * 1024


class UnwrittenWeights(RandomWeights):
    def take(self, name, *axes):
        return torch.zeros(1, dtype=dtype).expand(
            [getattr(axis, "count", axis) * getattr(axis, "width", 1) for axis in axes]
        )


class UnwrittenAdapter:
    def take(self, module, outputs, inputs):
        return UnwrittenWeights("cpu").take(module, 16, inputs), UnwrittenWeights("cpu").take(module, outputs, 16)

    def finish(self):
        pass


backend.Gpu = AbsentGpu
copy = torch.Tensor.copy_
torch.Tensor.copy_ = lambda self, other, **_: self if self.dim() > 1 else copy(self, other)  # weights take no memory
small = dict(
    layers=2, hidden=1024, intermediate_size=2048, heads=4, kv_heads=2, head_dim=256, vocab_size=1024, context=1024
)
gemma = dict(sliding_windows={0: 512}, qk_norm=True, post_norms=True, activation="gelu_tanh", rope=RopeConfig([1] * 96))
experts = MoEConfig(4, 2, True, [1])
pooler = PoolerConfig(pooling="mean", positions=(0, 1024))
plain = Weights(UnwrittenWeights("cpu"))
adapted = Weights(UnwrittenWeights("cpu"), "int4", [UnwrittenAdapter()])
models = [
    (ModelConfig(layers=1, context=1024, qkv_bias=True, rope=RopeConfig([1] * 64), **LLAMA_8B), plain, 2304),
    (ModelConfig(**small, **gemma, experts=experts, moe_intermediate_size=256), adapted, 512),
    (ModelConfig(**small | dict(kv_heads=4), activation="gelu", pooler=pooler), plain, 1),
]
for config, weights, rows in models:
    built = backend.TritonBackend(
        config, weights, Capacity(1024, 256, rows, 1), config.vocab_size, 1, ProcessGroup(RankPlacement())
    )
    with built._gpu.compiling(os.cpu_count()):
        built.warm_up()
gpu = AbsentGpu(torch.device("cpu"))
with gpu.compiling(os.cpu_count()):  # an odd width takes more memory to store
    for tile in (tile for tile in tiles.fitting(gpu) if tile.rows == 128):
        linear.multiply(gpu, gpu.empty(8, 64), Matrix(gpu.empty(1001, 64), torch.zeros(1001)), tile=tile)
for module in (attention, linear, routing, rowwise, sampler):
    for name, function in vars(module).items():
        for kernel in function.device_caches[0][0].values() if isinstance(function, triton.JITFunction) else ():
            words = [
                word for word in ("wgmma", "mma.sync", "cp.async", "griddepcontrol.wait") if word in kernel.asm["ptx"]
            ]
            fits = kernel.metadata.shared <= built._gpu.shared_bytes
            print(json.dumps(dict(name=name, fits=fits, words=words, shared=kernel.metadata.shared)))
