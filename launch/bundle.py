"""What a remote host needs: this very kh_jax as a wheel, and the user's own files."""

import base64
import contextlib
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kh_jax.errors import UserError
from kh_jax.version import __version__

WHEEL = f"kh_jax-{__version__}-py3-none-any.whl"
CONSTRAINTS = "constraints.txt"
FILES = "files"  # The folder that holds the user's files. The job runs in it.
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# In a checkout, the last three lie beside kh_jax/ and not in it.
_PACKAGES = ("kh_jax", "kh_jax.gin_configs", "kh_jax.launch", "kh_jax.tasks")


def relative(location: str) -> Path:
    """Checks a path to include, and returns the place that it keeps on the hosts."""
    place = Path(os.path.normpath(location))
    if place.is_absolute() or ".." in place.parts:
        raise UserError(
            f"Cannot include {location}: it would have another path on the hosts. Give a relative path "
            "inside the current folder."
        )
    if not place.exists():
        raise UserError(f"Cannot include {location}: there is no such file or folder.")
    return place


def contents(include: Sequence[str]) -> list[str]:
    return [WHEEL, CONSTRAINTS, *(f"{FILES}/{relative(location)}" for location in include)]


@contextlib.contextmanager
def staged(include: Sequence[str]) -> Iterator[Path]:
    """Yields a temporary folder with the `contents`, as they are now."""
    with tempfile.TemporaryDirectory(prefix="kh-jax-") as scratch:
        folder = Path(scratch)
        write_wheel(folder / WHEEL)
        (folder / CONSTRAINTS).write_text("".join(f"{pin}\n" for pin in pins()))
        (folder / FILES).mkdir()
        for place in map(relative, include):
            target = folder / FILES / place
            target.parent.mkdir(parents=True, exist_ok=True)
            if place.is_dir():
                # Hidden files are where credentials, histories and virtual environments live.
                ignore = shutil.ignore_patterns(".*", "__pycache__", folder.name)
                shutil.copytree(place, target, ignore=ignore, dirs_exist_ok=True)
            else:
                shutil.copy(place, target)
        yield folder


def write_wheel(target: Path) -> None:
    """Packs the code that is running, edits included. An installed wheel has no source to build from."""
    files: dict[str, bytes] = {}
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        root = Path(spec.origin).parent
        for file in root.rglob("*"):
            parts = file.relative_to(root).parts
            if file.is_file() and not any(part.startswith((".", "__pycache__")) for part in parts):
                files["/".join([*package.split("."), *parts])] = file.read_bytes()

    info = f"kh_jax-{__version__}.dist-info"
    files[f"{info}/METADATA"] = _metadata().encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/entry_points.txt"] = b"[console_scripts]\nkh-jax = kh_jax.cli.main:main\n"
    record = [f'"{name}",sha256={_digest(data)},{len(data)}\n' for name, data in sorted(files.items())]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(target, "w") as wheel:
        for name, data in sorted(files.items()):
            # A bare ZipInfo has a fixed date, so the same code gives the same bytes, and Docker's cache hits.
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def _metadata() -> str:
    try:
        installed = importlib.metadata.distribution("kh_jax")
    except importlib.metadata.PackageNotFoundError:
        raise UserError("kh_jax is not installed. Run `pip install -e .` in the checkout.") from None
    lines = ["Metadata-Version: 2.1", "Name: kh_jax", f"Version: {__version__}"]
    lines += [f"Provides-Extra: {extra}" for extra in installed.metadata.get_all("Provides-Extra", [])]
    return (
        "\n".join([*lines, *(f"Requires-Dist: {requirement}" for requirement in installed.requires or [])])
        + "\n"
    )


def pins() -> list[str]:
    """The version on this machine of all that a host may need, however indirectly. Without them, hosts made
    after a preemption could install newer packages in the middle of a run."""
    versions, seen = {}, set()
    waiting = [("kh-jax", extra) for extra in ("tpu", "cuda")]
    while waiting:
        if (wanted := waiting.pop()) in seen:
            continue
        seen.add(wanted)
        name, extra = wanted
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            installed = importlib.metadata.distribution(name)
            versions[name] = installed.version.partition("+")[0]
            for each in map(Requirement, installed.requires or []):
                if not each.marker or each.marker.evaluate({"extra": extra}):
                    waiting += [(canonicalize_name(each.name), its) for its in each.extras or [""]]
    return [f"{name}=={version}" for name, version in sorted(versions.items()) if name != "kh-jax"]
