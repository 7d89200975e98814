"""What a remote host needs: this very kh_jax as a wheel, and the user's own files."""

import base64
import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.util
import io
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kh_jax.errors import UserError
from kh_jax.launch.includes import included_files
from kh_jax.storage import checksums
from kh_jax.version import __version__

WHEEL = f"kh_jax-{__version__}-py3-none-any.whl"
CONSTRAINTS = "constraints.txt"
FILES = "files"  # The folder that holds the user's files. The job runs in it.
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# In a checkout, the last three lie beside kh_jax/ and not in it.
_PACKAGES = ("kh_jax", "kh_jax.gin_configs", "kh_jax.launch", "kh_jax.tasks")
# Any other file that lies in a checkout stays here.
_SOURCE = (".py", ".gin", ".jinja", "py.typed", "Dockerfile")
_OPTIONAL = {"s3": "s3fs", "wandb": "wandb"}


@dataclasses.dataclass(frozen=True)
class Bundle:
    """`include` are the paths that the user named. No file that holds one of the `secrets` is sent
    unasked."""

    include: Sequence[str] = ()
    secrets: Sequence[str] = dataclasses.field(default=(), repr=False)

    @functools.cached_property
    def files(self) -> list[Path]:
        """The user's files, relative to the current folder. They keep these paths on the hosts."""
        return included_files(self.include, self.secrets)

    @functools.cached_property
    def _made(self) -> dict[str, bytes]:
        return {WHEEL: wheel(), CONSTRAINTS: "".join(f"{pin}\n" for pin in pins()).encode()}

    def names(self) -> list[str]:
        return [WHEEL, CONSTRAINTS, *(f"{FILES}/{file}" for file in self.files)]

    def digest(self, *more: bytes) -> str:
        """It changes with any edit of the code, the pinned versions, the user's files or `more`."""
        parts = [hashlib.sha256(data).hexdigest() for data in (*self._made.values(), *more)]
        parts += [f"{file} {checksums.digest(file)}" for file in self.files]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields a temporary folder that holds the `names`, and that only this user can read."""
        with tempfile.TemporaryDirectory(prefix="kh-jax-") as scratch:
            folder = Path(scratch)
            for name, data in self._made.items():
                (folder / name).write_bytes(data)
            (folder / FILES).mkdir()
            for file in self.files:
                (folder / FILES / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, folder / FILES / file)
            yield folder


def extras(accelerator: str) -> str:
    """The extras that a host installs: its accelerator's, and those optional ones that this machine has."""
    return ",".join(
        [accelerator, *(name for name, module in _OPTIONAL.items() if importlib.util.find_spec(module))]
    )


def wheel() -> bytes:
    """Packs the code that is running, edits included. An installed wheel has no source to build from."""
    files: dict[str, bytes] = {}
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        root = Path(spec.origin).parent
        for file in root.rglob("*"):
            parts = file.relative_to(root).parts
            if file.name.endswith(_SOURCE) and file.is_file() and not any(p.startswith(".") for p in parts):
                files["/".join([*package.split("."), *parts])] = file.read_bytes()

    info = f"kh_jax-{__version__}.dist-info"
    files[f"{info}/METADATA"] = _metadata().encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/entry_points.txt"] = b"[console_scripts]\nkh-jax = kh_jax.cli.main:main\n"
    record = [f'"{name}",sha256={_digest(data)},{len(data)}\n' for name, data in sorted(files.items())]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, data in sorted(files.items()):
            # A bare ZipInfo has a fixed date, so the same code gives the same bytes, and Docker's cache hits.
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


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
    waiting = [("kh-jax", extra) for extra in ("tpu", "cuda", *_OPTIONAL)]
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
