import email
import importlib.metadata
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from kh_jax.launch import bundle


def test_included_files_keep_their_paths_without_hidden_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("mine/a.gin", "mine/.env", "mine/__pycache__/t.pyc", "deep/er/task.py", "deep/other.py"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    with bundle.staged(["mine/", "./deep/er/task.py"]) as folder:
        files = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
    assert files == {bundle.WHEEL, bundle.CONSTRAINTS, "files/mine/a.gin", "files/deep/er/task.py"}
    assert not folder.exists()


def test_all_dependencies_are_pinned_and_extras_kept(tmp_path, monkeypatch):
    info = tmp_path / "kh_jax-0.dist-info"
    info.mkdir()
    requirements = ["jinja2>=1", "not-installed-here", 'optax; extra == "tpu"', 'ruff; extra == "dev"']
    lines = [
        "Name: kh_jax",
        "Version: 0",
        "Provides-Extra: tpu",
        *(f"Requires-Dist: {line}" for line in requirements),
    ]
    (info / "METADATA").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    with bundle.staged([]) as folder, zipfile.ZipFile(folder / bundle.WHEEL) as wheel:
        (name,) = [name for name in wheel.namelist() if name.endswith("/METADATA")]
        metadata = email.message_from_bytes(wheel.read(name))
        pins = dict(line.split("==") for line in (folder / bundle.CONSTRAINTS).read_text().split())
    assert (metadata.get_all("Requires-Dist"), metadata.get_all("Provides-Extra")) == (requirements, ["tpu"])
    assert all(pins[name] == importlib.metadata.version(name) for name in ("jinja2", "markupsafe", "jaxlib"))
    assert "ruff" not in pins


@pytest.mark.slow
def test_the_wheel_installs_and_an_installed_copy_ships_the_same_code(tmp_path):
    pytest.importorskip("pip")
    first, second, site = tmp_path / bundle.WHEEL, tmp_path / "second.whl", tmp_path / "site"
    bundle.write_wheel(first)
    install = ["install", "--quiet", "--no-index", "--no-deps", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", site, first], check=True)
    code = f"""
from kh_jax.launch import bundle, gke
assert gke.DOCKERFILE.is_relative_to({str(site)!r}) and gke.DOCKERFILE.exists()
bundle.write_wheel({str(second)!r})"""
    subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True
    )

    def code_in(wheel):
        with zipfile.ZipFile(wheel) as archive:
            return {name: archive.read(name) for name in archive.namelist() if name.startswith("kh_jax/")}

    assert code_in(first) == code_in(second)
    assert {"kh_jax/gin_configs/models/base.gin", "kh_jax/tasks/__init__.py"} <= set(code_in(second))
