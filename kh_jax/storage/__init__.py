"""Paths, atomic writes, locks, checksums and stored formats, on disks, Cloud Storage and S3.

Other packages call the functions of `paths` and `outputs` as `storage.path(...)`, `storage.new_folder(...)`
and so on.
"""

import os

# Without this, epath reaches `gs://` through TensorFlow. It must be set before epath is imported.
os.environ.setdefault("EPATH_USE_TF", "0")

from kh_jax.storage.outputs import (
    begin_move,
    check_new_folder,
    lock_output,
    new_folder,
    scratch_folder,
    write_output,
)
from kh_jax.storage.paths import (
    MissingClient,
    PathLike,
    cache_folder,
    check_local_folder,
    check_output_file,
    check_writable,
    copy_file,
    is_remote,
    names_in,
    partial_name,
    path,
    remote_cache,
    remove_folder,
    write_bytes,
    write_json,
    write_text,
)

__all__ = [
    "MissingClient",
    "PathLike",
    "begin_move",
    "cache_folder",
    "check_local_folder",
    "check_new_folder",
    "check_output_file",
    "check_writable",
    "copy_file",
    "is_remote",
    "lock_output",
    "names_in",
    "new_folder",
    "partial_name",
    "path",
    "remote_cache",
    "remove_folder",
    "scratch_folder",
    "write_bytes",
    "write_json",
    "write_output",
    "write_text",
]
