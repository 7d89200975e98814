import email
import importlib.metadata
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from kh_jax.errors import UserError
from kh_jax.launch import bundle


def write(*names, text=""):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def sent(*include):
    return set(map(str, bundle.Bundle(include).files))


@pytest.fixture
def work(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def test_included_files_keep_their_paths_without_hidden_ones(work):
    write("mine/a.gin", "mine/.env", "mine/__pycache__/t.pyc", "deep/er/task.py", "deep/other.py")
    with bundle.Bundle(["mine/", "./deep/er/task.py"]).staged() as folder:
        files = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
    assert files == {bundle.WHEEL, bundle.CONSTRAINTS, "files/mine/a.gin", "files/deep/er/task.py"}
    assert not folder.exists()


@pytest.mark.parametrize("is_repository", [False, True])
def test_a_folder_gives_what_git_would_track_and_an_ignored_one_can_be_named(work, is_repository):
    write(
        "a.py", "notes.log", "corpus/corpus.json", "corpus/deep/shard", "src/b.py", "other/c.py", "prod.env"
    )
    write(".gitignore", text="*.log\ncorpus/\nprod.env\n")
    for folder in ["other", "."][: 1 + is_repository]:
        subprocess.run(["git", "init", "--quiet", folder], check=True)
    assert sent(".") == {"a.py", "src/b.py", "other/c.py"}
    assert sent("corpus", "notes.log") == {"corpus/corpus.json", "corpus/deep/shard", "notes.log"}
    assert sent("corpus/deep") == {"corpus/deep/shard"}


def test_a_link_is_followed_only_to_what_is_sent_anyway(work, caplog):
    write("../outside/x.txt", "mine/a.gin", "mine/deep/b.gin", "private.txt")
    links = {
        "out": "../../outside",
        "x.txt": "../../outside/x.txt",
        "up.txt": "../private.txt",
        "gone": "absent",
    }
    for name, target in (links | {"same.gin": "a.gin", "near": "deep", "loop": "."}).items():
        Path("mine", name).symlink_to(target)
    found = {name for name in sent("mine") if not name.startswith("mine/loop")}
    assert found == {"mine/a.gin", "mine/deep/b.gin", "mine/same.gin", "mine/near/b.gin"}
    for named in ("mine/out", "mine/x.txt", "mine/out/x.txt"):
        with pytest.raises(UserError, match="leads outside"):
            sent(named)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(
            (name, "")
            for name in ("id_rsa", "key.pem", "prod.env", "service-account.json", "deep/Secrets.YAML")
        ),
        ("project-1234.json", '{"type": "service_account"}'),
        ("backup.txt", "-----BEGIN OPENSSH " + "PRIVATE KEY-----"),
        ("run.sh", "export HF_TOKEN=hf_" + "aB" * 17),
    ],
)
def test_a_credential_is_refused_unless_it_is_named_by_itself(work, name, text):
    write("tokenizer.json", "special_tokens_map.json", "keyphrases.gin", "id_rsa.pub", "env.py")
    write(name, text=text)
    with pytest.raises(UserError, match=f"nothing was sent: {name}. "):
        sent(".")
    assert len(sent(".", name)) == 6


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
    with bundle.Bundle().staged() as folder, zipfile.ZipFile(folder / bundle.WHEEL) as wheel:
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
    first.write_bytes(bundle.wheel())
    install = ["install", "--quiet", "--no-index", "--no-deps", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", site, first], check=True)
    code = f"""
from kh_jax.launch import bundle, gke
assert gke.DOCKERFILE.is_relative_to({str(site)!r}) and gke.DOCKERFILE.exists()
open({str(second)!r}, "wb").write(bundle.wheel())"""
    subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True
    )

    def code_in(wheel):
        with zipfile.ZipFile(wheel) as archive:
            return {name: archive.read(name) for name in archive.namelist() if name.startswith("kh_jax/")}

    assert code_in(first) == code_in(second)
    assert {"kh_jax/gin_configs/models/base.gin", "kh_jax/reports/report.html.jinja"} <= set(code_in(second))
