"""What jobs on Cloud TPU and GKE share: hosts that start empty and may vanish."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from kh_jax.devices.machines import Machines
from kh_jax.errors import UserError
from kh_jax.launch import bundle


@dataclasses.dataclass(frozen=True)
class CloudJob:
    name: str
    command: Sequence[str]
    machines: Machines
    slices: int = 1
    spot: bool = False
    restarts: int = 3
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    include: Sequence[str] = ()
    # From the name of a PersistentVolumeClaim to where it is mounted.
    volumes: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_name(self.name)
        if self.slices > 1 and not self.machines.is_tpu:
            raise UserError("--slices is for TPUs. For more GPUs, name a larger size, such as h100-32.")
        for location in self.include:
            bundle.relative(location)

    @property
    def hosts(self) -> int:
        return self.slices * self.machines.hosts

    def is_mounted(self, location: str) -> bool:
        return any(
            PurePosixPath(os.path.normpath(location)).is_relative_to(at) for at in self.volumes.values()
        )

    def check_output(self, location: str) -> None:
        if "://" not in location and not self.is_mounted(location):
            raise UserError(
                f"--out {location} would be on a host's own disk, which the other hosts cannot see and "
                f"which is "
                "deleted with the job. Give a gs:// path, or on GKE one under a --volume."
            )

    def check_input(self, location: str) -> None:
        if "://" in location or self.is_mounted(location):
            return
        place = Path(os.path.normpath(location))
        if ".." in place.parts or not any(
            place.is_relative_to(bundle.relative(path)) for path in self.include
        ):
            raise UserError(
                f"The hosts will not have {location}. Give a gs:// path, or a relative path that you also "
                "pass to --include."
            )


def check_name(name: str) -> None:
    # Both systems build host names from it, and those hold 63 characters.
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", name):
        raise UserError(
            f"{name!r} cannot name a job. Use up to 40 lower-case letters, digits and hyphens, with a "
            "letter first and no hyphen last."
        )
