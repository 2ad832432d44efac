import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs
import pytest
import torch
from huggingface_hub import constants
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before transformers imports Triton

from support import SMOL, TRITON_DEVICE, downloaded

signal.signal(signal.SIGINT, signal.default_int_handler)  # a script starts a background job with Ctrl-C ignored
settings.register_profile("heddle", derandomize=True, deadline=None, database=None)
settings.load_profile("heddle")


def pytest_configure(config):
    """The run has its own cache folder, and shares only compiled kernels and downloads with the user."""
    if hasattr(config, "workerinput"):  # xdist's workers inherit the variable
        return
    users = platformdirs.user_cache_path()
    own = Path(tempfile.mkdtemp(prefix="heddle-tests-"))
    config.add_cleanup(lambda: shutil.rmtree(own))
    (own / "heddle").mkdir()
    for name in "heddle/kernels", "pip":
        (users / name).mkdir(parents=True, exist_ok=True)
        (own / name).symlink_to(users / name)
    os.environ.setdefault("HF_HOME", constants.HF_HOME)
    os.environ["XDG_CACHE_HOME"] = str(own)


@pytest.hookimpl(tryfirst=True)  # before tests are chosen by their marks
def pytest_collection_modifyitems(items):
    for item in items:
        is_slow = item.get_closest_marker("triton") or {"heddle_server", "smol_folder"} & set(item.fixturenames)
        if is_slow and not item.get_closest_marker("quick"):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and TRITON_DEVICE == "cpu":
        pytest.skip("There is no GPU.")


@pytest.fixture(scope="session")
def smol_folder():
    return downloaded(SMOL)


@pytest.fixture(scope="session")
def environment(pytestconfig):
    """Makes a virtual environment for an outside tool, kept in pytest's cache, and returns its bin folder."""

    def make(name, *requirements, borrow=False):
        folder = pytestconfig.cache.mkdir("environments") / name
        stamp = folder / "installed"
        wanted = repr((sys.executable, requirements))
        if not stamp.exists() or stamp.read_text() != wanted:
            shutil.rmtree(folder, ignore_errors=True)
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            if borrow:  # torch and transformers
                (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
            subprocess.run([folder / "bin/pip", "install", "--quiet", *requirements], check=True)
            stamp.write_text(wanted)
        return folder / "bin"

    return make


@pytest.fixture(scope="session")
def conda(pytestconfig):
    """Installs a program from conda-forge with micromamba, into pytest's cache, and returns its bin folder."""

    def make(name, *requirements):
        if not (folder := pytestconfig.cache.mkdir("environments") / name).exists():
            subprocess.run(
                ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *(requirements or [name])],
                check=True,
            )
        return folder / "bin"

    return make
