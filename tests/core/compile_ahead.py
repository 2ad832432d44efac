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

from heddle.core.architecture import Architecture
from heddle.core.backend import Capacity
from heddle.core.cuda import attention, backend, linear, rowwise, sampler
from heddle.core.group import Group
from heddle.core.random_weights import RandomWeights
from heddle.core.setup import Place

# Of shared memory for one program, from the table of compute capabilities in NVIDIA's CUDA programming guide.
SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}
LLAMA_8B = dict(hidden=4096, inner=14336, heads=32, kv_heads=8, head_dim=128, vocabulary=128256)

capability, dtype = int(sys.argv[1]), getattr(torch, sys.argv[2])
target = GPUTarget("cuda", capability, 32)
driver = dict(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
triton.runtime.driver.set_active(types.SimpleNamespace(**driver))


class Absent(backend.Gpu):
    def __init__(self, device):
        super().__init__(device)
        self.dtype, self.processors, self.generation = dtype, 132, capability // 10
        self.shared_bytes = SHARED_KIB[capability] * 1024


class Unwritten(RandomWeights):
    def take(self, name, *axes):
        return torch.zeros(1, dtype=dtype).expand(
            [getattr(axis, "count", axis) * getattr(axis, "width", 1) for axis in axes]
        )


backend.Gpu = Absent
rest = dict(context=1024, norm_eps=1e-5, tied=False, attention_bias=False, mlp_bias=False, rotary_gain=1)
shape = Architecture(layers=1, frequencies=[1] * 64, **LLAMA_8B, **rest)
torch.Tensor.copy_ = lambda self, *_, **__: self  # the weights' memory is never touched
built = backend.TritonBackend(shape, Unwritten("cpu"), Capacity(1024, 256, 2304, 1), 128256, 1, Group(Place()))
with built._gpu.compiling(os.cpu_count()):
    built.rehearse()
for module in (attention, linear, rowwise, sampler):
    for name, function in vars(module).items():
        for kernel in function.device_caches[0][0].values() if isinstance(function, triton.JITFunction) else ():
            words = [
                word for word in ("wgmma", "mma.sync", "cp.async", "griddepcontrol.wait") if word in kernel.asm["ptx"]
            ]
            fits = kernel.metadata.shared <= built._gpu.shared_bytes
            print(json.dumps(dict(name=name, fits=fits, words=words, shared=kernel.metadata.shared)))
