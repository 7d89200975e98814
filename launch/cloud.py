"""A job on Cloud TPU or GKE, and the checks of its paths.

Cloud hosts start with none of the user's files, and their disks are lost when they are preempted or deleted.
So inputs must be remote, mounted or sent with the job, and outputs must be remote or mounted.
"""

import dataclasses
import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from kh_jax.devices.machines import Machines
from kh_jax.errors import UserError
from kh_jax.launch.bundle import Bundle
from kh_jax.storage.file_names import CORPUS_MANIFEST, EXPORT_MANIFEST, RUN_MANIFEST

DEFAULT_HOURS = 24.0
# A folder that holds one of these is a corpus or a model, so all of its files must be sent.
_MANIFESTS = (CORPUS_MANIFEST, EXPORT_MANIFEST, RUN_MANIFEST, "config.json")


@dataclasses.dataclass(frozen=True)
class CloudJob:
    """A kh-jax command, and the cloud machines to run it on.

    `machines` describes one slice. `restarts` is the number allowed after crashes, and `max_hours` limits how
    long the job holds its machines. The values of `env` may be secrets. `bundle` holds the code and the
    local files that are sent to the hosts.
    """

    name: str
    command: Sequence[str]
    machines: Machines
    slices: int = 1
    spot: bool = False
    restarts: int = 3
    max_hours: float = DEFAULT_HOURS
    env: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    bundle: Bundle = dataclasses.field(default_factory=Bundle)
    # Maps the name of a PersistentVolumeClaim to its mount path.
    volumes: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_name(self.name)
        if self.slices > 1 and not self.machines.is_tpu:
            raise UserError("--slices is for TPUs. For more GPUs, name a larger size, such as h100-32.")

    @property
    def hosts(self) -> int:
        return self.slices * self.machines.hosts

    def is_mounted(self, location: str) -> bool:
        return any(
            PurePosixPath(os.path.normpath(location)).is_relative_to(mount) for mount in self.volumes.values()
        )

    def check_output(self, location: str) -> None:
        if "://" not in location and not self.is_mounted(location):
            raise UserError(
                f"--out {location} would be on a host's own disk, which the other hosts cannot see and "
                "which is deleted with the job. Give a path on gs:// or s3://, or "
                "on GKE one under a --volume."
            )

    def check_input(self, location: str) -> None:
        """Raises `UserError` unless the hosts will be able to read `location`."""
        if "://" in location or self.is_mounted(location):
            return
        if not os.path.exists(location) and (matches := glob.glob(location, recursive=True)):
            for match in matches:
                self.check_input(match)
            return
        path = Path(os.path.normpath(location))
        sent = {file for file in self.bundle.files if file.is_relative_to(path)}
        if not sent:
            raise UserError(
                f"The hosts will not have {location}. Give a path on gs:// or s3://, or a relative path that "
                "you also pass to --include. Within a folder, --include leaves out what git ignores."
            )
        if any((path / name).is_file() for name in _MANIFESTS):
            required = {file for file in path.rglob("*") if file.is_file() and "/." not in f"/{file}"}
            if missing := required - sent:
                raise UserError(
                    f"The hosts will not have {min(missing)}, since git ignores it or it is a link to a file "
                    f"that is not sent. Put {location} in a bucket, or pass that file to --include."
                )


def check_name(name: str) -> None:
    # Cloud TPU and GKE both build host names from the job's name, and those are limited to 63 characters.
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", name):
        raise UserError(
            f"{name!r} cannot name a job. Use up to 40 lower-case letters, digits and hyphens, with a "
            "letter first and no hyphen last."
        )
