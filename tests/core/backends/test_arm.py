"""The kernels as aarch64 code: an aarch64 Python runs some of their tests, under Debian's qemu-user.

Nearly all the time goes to compiling the kernels in the emulator, so a second run of the same sources is much faster.
"""

import os
import shutil
import site
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from heddle.core.toy import toy_model
from support import expected_logits, random_tokens

pytestmark = pytest.mark.full

# The compiled packages that the tests import. They borrow the pure ones from this environment.
COMPILED = """hypothesis kernels llvmlite msgspec numba numpy psutil pyyaml regex safetensors sentencepiece tokenizers
triton""".split()  # noqa: SIM905
TORCH = "torch==2.10.0"  # its aarch64 wheel on PyPI needs no CUDA libraries
GLIBC = 34  # its minor version

# For each file, groups of words. A test is run if its name has all the words of a group.
WITHOUT_DOT_PRODUCTS = {
    "on_arm.py": ["logits"],
    "test_blocks.py": ["sixteen_bits", "fused_parts"],
    "test_codebooks.py": ["every_code 1e-12", "extremes"],
    "test_cpu.py": ["two_segments"],
    "test_cpu_attention.py": ["errs odd", "errs sinks", "same_in_chunks odd"],
    "test_cpu_routing.py": ["softmax", "groups", "own_matrix"],
    "test_cpu_rowwise.py": ["activation", "sums", "soft_cap", "spread"],
    "test_grouped.py": ["each_layout", "requantized 96", "overflow", "extremes"],
    "test_minifloats.py": ["every_fp8", "every_mxfp4", "extremes"],
    "test_sampling.py": ["very_token", "logprobs_are", "from_nan"],
    "test_scan.py": ["what_the_reference", "no_bit 0-"],
}
WITH_DOT_PRODUCTS = {"test_blocks.py": ["Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "not_finite", "each_expert Q5_0-Q5_0"]}


@pytest.fixture(scope="module")
def emulated_python(conda):
    """The command that starts it. Its files are kept in pytest's cache."""
    assert shutil.which("qemu-aarch64"), "These tests need Debian's qemu-user."
    python = "python{}.{}".format(*sys.version_info)
    packages = python.replace("python", "python="), f"sysroot_linux-aarch64=2.{GLIBC}", "libstdcxx"
    root = conda(f"aarch64-{python}", "--platform=linux-aarch64", *packages).parent
    requirements = [TORCH, *(f"{name}=={version(name)}" for name in COMPILED)]
    wheels, stamp = root / "wheels", root / "installed"
    if not stamp.exists() or stamp.read_text() != repr(requirements):
        shutil.rmtree(wheels, ignore_errors=True)
        platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, GLIBC + 1)]
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", wheels, *platforms]
        subprocess.run([*install, *requirements], check=True)
        stamp.write_text(repr(requirements))
    borrowed = f"{wheels}\nimport site; site.addsitedir({site.getsitepackages()[0]!r})\n"
    (root / "lib" / python / "site-packages/borrowed.pth").write_text(borrowed)
    libraries = "-L", root / "aarch64-conda-linux-gnu/sysroot", "-E", f"LD_LIBRARY_PATH={root / 'lib'}"
    return ["qemu-aarch64", *libraries, root / "bin/python"]


def environment(core):
    return {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")} | {"QEMU_CPU": core}


def assert_pass(python, selection, tmp_path, **variables):
    files = [Path(__file__).with_name(name) for name in selection]
    groups = [[name, *words.split()] for name, groups in selection.items() for words in groups]
    chosen = "-m", "not triton and not gpu", "-k", " or ".join(" and ".join(words) for words in groups)
    command = [*python, "-m", "pytest", "-v", "--durations=10", "-p", "no:cacheprovider", *chosen, *files]
    env = environment("neoverse-n1") | {"ARM_FOLDER": str(tmp_path)} | variables
    with open(tmp_path / "log", "w") as log:
        result = subprocess.run(command, env=env, stdout=log)
    output = (tmp_path / "log").read_text()
    assert result.returncode == 0, output
    passed = [line for line in output.splitlines() if "PASSED" in line]
    assert not [words for words in groups if not any(all(word in line for word in words) for line in passed)]


@pytest.mark.parametrize(("core", "has_dot_products"), [("cortex-a72", False), ("neoverse-n1", True)])
def test_dot_products_are_used_on_the_cores_that_have_them(emulated_python, core, has_dot_products):
    probe = "from heddle.core.backends.cpu.form import *; print(platform.machine(), FORM.name, ARM_DOT_PRODUCTS)"
    found = subprocess.check_output([*emulated_python, "-c", probe], env=environment(core), text=True)
    assert found.split() == ["aarch64", "portable", str(has_dot_products)]


def test_the_kernels_are_right_without_dot_products(emulated_python, tmp_path):
    """They are compiled for a Cortex-A72, but run on a later core, since this build of PyTorch needs one."""
    model = toy_model(hidden_size=72, num_attention_heads=6, head_dim=20, intermediate_size=101)
    model.save_pretrained(tmp_path)
    tokens = random_tokens(300)
    torch.save((tokens, expected_logits(model, tokens)), tmp_path / "expected.pt")
    assert_pass(emulated_python, WITHOUT_DOT_PRODUCTS, tmp_path, NUMBA_CPU_NAME="cortex-a72", NUMBA_CPU_FEATURES="")


def test_the_byte_tile_is_right_with_dot_products(emulated_python, tmp_path):
    assert_pass(emulated_python, WITH_DOT_PRODUCTS, tmp_path)
