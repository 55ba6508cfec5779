"""`make installs`: the main job from each kind of install. These need a package index."""

import os
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

import beeos
from support import ROOT, snippets


def run(*command, status=0, **options):
    env = {name: value for name, value in os.environ.items() if "PYTHON" not in name}
    done = subprocess.run(
        list(map(str, command)), env=env, capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def bundle(folder, *variables):
    run("make", "bundle", f"VENV={sys.prefix}", f"BUNDLE={folder}", *variables, cwd=ROOT)
    return sorted(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    return bundle(tmp_path_factory.mktemp("bundle"))


@pytest.fixture(scope="module")
def wheel(wheels):
    return next(path for path in wheels if path.name.startswith("beeos_harness-"))


@pytest.mark.parametrize("source", ["wheel", "git", "bundle"])
def test_the_main_job(source, wheel, wheels, tmp_path):
    what = {"wheel": [wheel], "git": [f"git+{ROOT.as_uri()}"], "bundle": ["--no-index", *wheels]}
    (tmp_path / "bot.py").write_text("def answer(prompt):\n    yield from prompt.text.upper()\n")
    scripts = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", scripts.parent)
    run(scripts / "pip", "install", *what[source], cwd=tmp_path)
    assert not {"websockets", "cryptography", "pytest"} & set(run(scripts / "pip", "list").split())
    said = run(scripts / "harness-runner", "chat", "bot.py:answer", input="hello\n", cwd=tmp_path)
    assert said == "HELLO\n"


def test_the_wheel_holds_the_three_packages_whole(wheel):
    expected = {
        path.relative_to((ROOT / folder).parent).as_posix()
        for folder in ("beeos", "cmd/harness_runner", "internal/beeos_localcloud")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".typed")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if "dist-info" not in name} == expected


def test_the_manuals_upgrade_in_a_clone_that_built_an_earlier_release(cloud, tmp_path):
    clone = tmp_path / "clone"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "build", "dist"))
    left = clone / "build" / "lib" / "beeos" / "journal"  # which would hide journal.py
    left.mkdir(parents=True)
    (left / "__init__.py").touch()
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    exports = [f"export {name}={shlex.quote(value)}" for name, value in cloud.environment.items()]
    script = "\n".join([". ../venv/bin/activate", *exports, snippets("upgrading.md", "sh")[0]])
    assert f"\n{beeos.__version__}\n" in run("sh", "-ec", script, cwd=clone)


def test_a_bundle_for_another_python_and_platform(tmp_path):
    version, platform = "3.8", "manylinux2014_aarch64"
    wheels = bundle(tmp_path, f"TARGET_PYTHON={version}", f"TARGET_PLATFORM={platform}")
    assert any("cp38" in path.name and platform in path.name for path in wheels)
    target = "--python-version", version, "--platform", platform, "--only-binary", ":all:"
    into = "--target", tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-index", *target, *into, *wheels)


def test_a_zipapp_has_every_command_and_its_exit_status(wheels, tmp_path):
    app, python = tmp_path / "my runner.pyz", tmp_path / "venv" / "bin" / "python"
    run("make", "zipapp", f"ZIPAPP={app}", cwd=ROOT)
    run(sys.executable, "-m", "venv", python.parents[1])
    libraries = [path for path in wheels if not path.name.startswith("beeos_harness-")]
    run(python, "-m", "pip", "install", "--no-index", *libraries)
    assert run(python, app, "chat", input="hello\n", cwd=tmp_path) == "You said: hello\n"
    run(python, app, "keygen", "key.json", cwd=tmp_path)
    run(python, app, "status", "--state-dir", "state", cwd=tmp_path)
    run(python, app, "send", "c", "text", "--state-dir", "state", status=1, cwd=tmp_path)
    run(python, app, "run", "builtins:repr", status=2, cwd=tmp_path)
    assert "BEEOS_KEY_FILE" in run(python, app, "doctor", status=2, cwd=tmp_path)
    assert "--json" in run(python, app, "cloud", "--help", cwd=tmp_path)
