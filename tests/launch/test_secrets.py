"""A planted secret and a key file are in nothing that a launcher prints, writes or sends."""

import base64
import stat
import tarfile
import zipfile
from pathlib import Path

import pytest

from kh_jax.cli.main import main
from kh_jax.launch import tpu, tpu_host

SECRET, OTHER, KEY = "planted-0451", "planted $(too)\n'=", "planted-key-material"
TRAIN = ["--", "train", "models/base", "--data", "gs://b/corpus", "--out", "gs://b/run"]
CLOUD = ["--name", "job", "--hardware", "v5e-4", "--include", "."]
SYSTEMS = {
    "local": [],
    "slurm": [],
    "tpu": [*CLOUD, "--zone", "z", "--keep"],
    "gke": [*CLOUD, "--image", "i", "--build"],
}


def unpacked(file):
    """Everything that a file holds, archives within archives included."""
    if file.name.endswith(".tar.gz"):
        with tarfile.open(file) as archive:
            return b"".join(archive.extractfile(each).read() for each in archive if each.isfile())
    if file.name.endswith(".whl"):
        with zipfile.ZipFile(file) as archive:
            return b"".join(map(archive.read, archive.namelist()))
    return file.read_bytes()


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_value_reaches_the_job_through_its_own_channel_and_no_other(stand_ins, monkeypatch, capfd, system):
    monkeypatch.setattr(tpu, "POLL_SECONDS", 0.01)
    monkeypatch.setenv("STAND_IN_HOSTS", "1")
    monkeypatch.setenv("HF_TOKEN", SECRET)
    (stand_ins.folder / "upcoming").write_text("ACTIVE\n")
    Path("../outside.txt").write_text(KEY)
    Path("link.txt").symlink_to("../outside.txt")
    for name, text in (("mine.gin", "mine"), ("id_rsa", KEY), (".env", KEY), ("run.sh", f"X={SECRET}")):
        Path(name).write_text(text)
    launch = [
        "launch",
        system,
        "--no-preflight",
        *SYSTEMS[system],
        "--env",
        "HF_TOKEN",
        "--env",
        f"OTHER={OTHER}",
    ]
    if "--include" in launch:
        assert main([*launch, *TRAIN]) == 2 and not list((stand_ins.folder / "calls").iterdir())
        Path(".gitignore").write_text("id_rsa")
        assert main([*launch, *TRAIN]) == 2
        Path(".gitignore").write_text("id_rsa\nrun.sh")
    assert main([*launch, "--dry-run", *TRAIN]) == main([*launch, *TRAIN]) == 0

    printed = "".join(capfd.readouterr())
    assert ("files/mine.gin" in printed) == ("--include" in launch)
    # The stand-ins record their processes' environments, which is how the values are meant to travel.
    files = [
        file
        for file in stand_ins.folder.rglob("*")
        if file.is_file()
        and not file.is_symlink()
        and file.suffix != ".env"
        and file.name != tpu_host.SECRETS
    ]
    everything = b"".join([printed.encode(), *map(unpacked, files)])
    assert b"models/base" in everything and b"planted" not in everything
    assert not any(base64.b64encode(text.encode())[:12] in everything for text in (SECRET, OTHER, KEY))

    if system == "gke":
        given = {name.removeprefix("KH_JAX_ENV_"): x for name, x in stand_ins.variables("kubectl").items()}
    else:
        given = stand_ins.variables("sbatch") if system == "slurm" else stand_ins.environment()
    assert (given["HF_TOKEN"], given["OTHER"]) == (SECRET, OTHER)
    if system == "tpu":
        assert stat.S_IMODE((stand_ins.folder / "hosts/0" / tpu_host.SECRETS).stat().st_mode) == 0o600


@pytest.mark.parametrize("word", [f"MY-TOKEN={SECRET}", "hf_planted", f"={SECRET}"])
def test_a_mistyped_variable_is_not_repeated(capsys, word):
    with pytest.raises(SystemExit):
        main(["launch", "local", "--env", word, *TRAIN])
    assert "planted" not in (stderr := capsys.readouterr().err) and "--env" in stderr
