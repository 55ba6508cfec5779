"""The vendor's package `beeos` on PyPI has our import name."""

import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, runner

THEIRS = "from .client import BeeOS\n__all__ = ['BeeOS']\n"


@pytest.mark.parametrize("command", ["--help", "doctor", "run"])
@pytest.mark.parametrize("init", [THEIRS, "import not_installed", None])  # None: it was uninstalled
def test_the_command_names_it_in_one_sentence(tmp_path, command, init):
    package = shutil.copytree(ROOT / "beeos", tmp_path / "beeos")
    shutil.copytree(ROOT / "cmd" / "harness_runner", tmp_path / "harness_runner")
    (package / "client.py").write_text("class BeeOS: pass\n")
    (package / "__init__.py").unlink()
    if init:
        (package / "__init__.py").write_text(init)
    words = [sys.executable, "-E", "-S", "-m", "harness_runner", command]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    (said,) = done.stderr.splitlines()
    assert done.returncode == 2 and "PyPI" in said and "pip uninstall beeos" in said


def test_doctor_says_that_ours_has_replaced_theirs(cloud, tmp_path):
    env = {**os.environ, **cloud.environment, "PYTHONPATH": str(tmp_path)}
    assert "PyPI" not in runner("doctor", env=env).stdout
    (tmp_path / "beeos-0.2.0.dist-info").mkdir()
    (tmp_path / "beeos-0.2.0.dist-info" / "METADATA").write_text("Name: beeos\nVersion: 0.2.0\n")
    done = runner("doctor", env=env)
    assert done.returncode == 0 and "warn  package: the vendor's `beeos` from PyPI" in done.stdout
