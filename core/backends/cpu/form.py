"""Which instruction set the kernels are compiled for, which is called their form.

`NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` can ask for a lesser form than the processor allows.
"""

import platform

import numpy as np
from llvmlite.binding import get_host_cpu_name
from msgspec import Struct
from numba import config
from numba.core.codegen import get_host_cpu_features


class Form(Struct, frozen=True):
    name: str
    needs: tuple[str, ...]  # LLVM's names of processor features
    lanes: int  # 32-bit lanes in a register
    sums: int  # registers that a tile may fill with accumulators
    rows: int  # the height of the tallest tile


def _arm_features() -> str:
    """LLVM does not look for ARM's dot products, and would stop at one on a core that it does not know by name."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    has_dot_products = "ASIMDDP" in extensions.get("baseline", []) + extensions.get("found", [])
    return ",".join(filter(None, [get_host_cpu_features(), "+dotprod" if has_dot_products else ""]))


IS_ARM = platform.machine() in ("aarch64", "arm64")  # Linux's name, and Apple's
if IS_ARM and config.CPU_FEATURES is None:
    config.CPU_FEATURES = _arm_features()  # Numba reads it when the first kernel is defined

FORMS = (
    Form("avx512", ("avx512f", "avx512bw"), lanes=16, sums=24, rows=12),
    Form("avx2", ("avx2", "fma", "f16c"), lanes=8, sums=12, rows=6),
    Form("portable", (), lanes=4, sums=12, rows=6),
)
FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FORM = next(form for form in FORMS if all(f"+{name}" in FEATURES.split(",") for name in form.needs))
VNNI = {16: "+avx512vnni", 8: "+avxvnni"}.get(FORM.lanes) in FEATURES.split(",")  # dot products of bytes
ARM_DOT_PRODUCTS = FORM.name == "portable" and "+dotprod" in FEATURES.split(",")
# AMD's cores with AVX-512 have four vector pipes, of which two multiply, so Winograd's identity pays in `Int16Tile`.
# Elsewhere an addition would take a product's place.
SPARE_ADDERS = FORM.lanes == 16 and (config.CPU_NAME or get_host_cpu_name()).startswith("znver")
