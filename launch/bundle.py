"""The files that are sent to remote hosts.

They are a wheel of the kh_jax code that is running, pip constraints that pin its dependencies to the versions
on this machine, and the user's own files.
"""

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
# In a checkout, the last three are beside kh_jax/ and not inside it.
_PACKAGES = ("kh_jax", "kh_jax.gin_configs", "kh_jax.launch", "kh_jax.tasks")
# Only these files go into the wheel, so that stray files in a checkout are not sent.
_SOURCE_SUFFIXES = (".py", ".gin", ".jinja", "py.typed", "Dockerfile")
# Maps an extra to the module whose presence shows that it is installed.
_OPTIONAL_EXTRAS = {"s3": "s3fs", "wandb": "wandb"}


@dataclasses.dataclass(frozen=True)
class Bundle:
    """The wheel, the constraints and the user's files for one job.

    `include` are the paths given to `--include`. `secrets` are the values of `--env`: a file that contains
    one is refused, unless `include` names that very file.
    """

    include: Sequence[str] = ()
    secrets: Sequence[str] = dataclasses.field(default=(), repr=False)

    @functools.cached_property
    def files(self) -> list[Path]:
        """The user's files, relative to the current folder. They keep these paths on the hosts."""
        return included_files(self.include, self.secrets)

    @functools.cached_property
    def _generated_files(self) -> dict[str, bytes]:
        return {WHEEL: wheel(), CONSTRAINTS: "".join(f"{pin}\n" for pin in pins()).encode()}

    def names(self) -> list[str]:
        """Returns the path of every file in the bundle, relative to its root."""
        return [WHEEL, CONSTRAINTS, *(f"{FILES}/{file}" for file in self.files)]

    def digest(self, *extra: bytes) -> str:
        """Returns a hash of the code, the pinned versions, the user's files and `extra`."""
        parts = [hashlib.sha256(data).hexdigest() for data in (*self._generated_files.values(), *extra)]
        parts += [f"{file} {checksums.digest(file)}" for file in self.files]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields a temporary folder that holds the bundle's files, and that only this user can read."""
        with tempfile.TemporaryDirectory(prefix="kh-jax-") as scratch:
            folder = Path(scratch)
            for name, data in self._generated_files.items():
                (folder / name).write_bytes(data)
            (folder / FILES).mkdir()
            for file in self.files:
                (folder / FILES / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, folder / FILES / file)
            yield folder


def extras(accelerator: str) -> str:
    """Returns the pip extras for a host: its accelerator's, and the optional ones that are installed here."""
    return ",".join(
        [
            accelerator,
            *(name for name, module in _OPTIONAL_EXTRAS.items() if importlib.util.find_spec(module)),
        ]
    )


def wheel() -> bytes:
    """Returns a wheel of the code that is running, including uncommitted edits.

    The wheel is written directly, because an installed kh_jax has no source tree for a build tool to use.
    """
    files: dict[str, bytes] = {}
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        root = Path(spec.origin).parent
        for file in root.rglob("*"):
            parts = file.relative_to(root).parts
            if (
                file.name.endswith(_SOURCE_SUFFIXES)
                and file.is_file()
                and not any(p.startswith(".") for p in parts)
            ):
                files["/".join([*package.split("."), *parts])] = file.read_bytes()

    dist_info = f"kh_jax-{__version__}.dist-info"
    files[f"{dist_info}/METADATA"] = _metadata().encode()
    files[f"{dist_info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{dist_info}/entry_points.txt"] = b"[console_scripts]\nkh-jax = kh_jax.cli.main:main\n"
    record = [f'"{name}",sha256={_record_hash(data)},{len(data)}\n' for name, data in sorted(files.items())]
    files[f"{dist_info}/RECORD"] = "".join([*record, f"{dist_info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, data in sorted(files.items()):
            # A bare ZipInfo has a fixed date, so the same code gives the same bytes and Docker can reuse its
            # cached layer.
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _record_hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def _metadata() -> str:
    try:
        installed = importlib.metadata.distribution("kh_jax")
    except importlib.metadata.PackageNotFoundError:
        raise UserError("kh_jax is not installed. Run `pip install -e .` in the checkout.") from None
    lines = [
        "Metadata-Version: 2.1",
        "Name: kh_jax",
        f"Version: {__version__}",
        *(f"Provides-Extra: {extra}" for extra in installed.metadata.get_all("Provides-Extra", [])),
        *(f"Requires-Dist: {requirement}" for requirement in installed.requires or []),
    ]
    return "\n".join(lines) + "\n"


def pins() -> list[str]:
    """Returns `name==version` for each direct or indirect dependency that is installed on this machine.

    Without these pins, hosts that are created after a preemption could install newer packages in the middle
    of a run.
    """
    versions, seen = {}, set()
    pending = [("kh-jax", extra) for extra in ("tpu", "cuda", *_OPTIONAL_EXTRAS)]
    while pending:
        if (name_and_extra := pending.pop()) in seen:
            continue
        seen.add(name_and_extra)
        name, extra = name_and_extra
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            installed = importlib.metadata.distribution(name)
            versions[name] = installed.version.partition("+")[0]
            for requirement in map(Requirement, installed.requires or []):
                if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                    pending += [
                        (canonicalize_name(requirement.name), its_extra)
                        for its_extra in requirement.extras or [""]
                    ]
    return [f"{name}=={version}" for name, version in sorted(versions.items()) if name != "kh-jax"]
