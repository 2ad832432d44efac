"""Installs that a user would make, served from outside the checkout."""

import re
import site
import subprocess
import sys
from pathlib import Path

import pytest

from support import fetch

ROOT = Path(__file__).parent.parent


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_serves_from_outside_the_checkout(tmp_path, heddle_toy, source):
    """The new environment borrows this one's libraries, but not its editable Heddle."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    target = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
        [target] = tmp_path.glob("*.whl")
    subprocess.run([tmp_path / "env/bin/pip", "install", "--no-deps", target], check=True)
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "libraries.pth").write_text(site.getsitepackages()[0])
    command = [tmp_path / "env/bin/heddle", "serve", heddle_toy, "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(match[0] for line in server.stderr if (match := re.search(r"http://\S+", line)))
            _, body = fetch(f"{url}/completions", {"prompt": "a", "ignore_eos": True})
            assert body["usage"]["completion_tokens"] == 16
        finally:
            server.terminate()
    code = "import sys, heddle; print(len(heddle.Engine(sys.argv[1]).generate('a', ignore_eos=True)[0].token_ids))"
    assert subprocess.check_output([tmp_path / "env/bin/python", "-c", code, heddle_toy], cwd=tmp_path) == b"16\n"
