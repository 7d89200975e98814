"""Lets Orbax read and write arrays on S3.

TensorStore, which stores Orbax's arrays, has an S3 driver. But Orbax passes it only local and gs:// paths,
and has no public way to add another scheme. So this module patches a private function of Orbax. No other
module patches Orbax. The files are the same in every store, so a run can be copied between stores.
tests/scale/test_s3.py tests the patch.
"""

import functools
import os
from typing import Any

from kh_jax import storage

# kh_jax.storage must be imported before Orbax, to stop Orbax's path library from loading TensorFlow.
from kh_jax.storage import s3

# isort: split
from orbax.checkpoint._src.serialization import tensorstore_utils

# Orbax is asked for the TensorStore spec of a local path under this prefix, which is then rewritten for S3.
_PLACEHOLDER = "/kh_jax-s3/"


@functools.cache
def install() -> None:
    """Patches Orbax to accept s3:// paths. All other paths are handled as before."""
    build = tensorstore_utils.build_kvstore_tspec

    @functools.wraps(build)
    def build_for_s3_too(directory: Any, *arguments: Any, **options: Any) -> Any:
        if not os.fspath(directory).startswith("s3://"):
            return build(directory, *arguments, **options)
        local = str(storage.path(directory)).replace("s3://", _PLACEHOLDER, 1)
        return _rewrite_for_s3(build(local, *arguments, **options))

    tensorstore_utils.build_kvstore_tspec = build_for_s3_too


def _rewrite_for_s3(spec: Any) -> Any:
    """Replaces each file driver under the placeholder prefix in a TensorStore spec with the S3 driver."""
    if isinstance(spec, list):
        return list(map(_rewrite_for_s3, spec))
    if not isinstance(spec, dict):
        return spec
    if spec.get("driver") == "file" and spec.get("path", "").startswith(_PLACEHOLDER):
        return s3.tensorstore_spec(spec["path"].replace(_PLACEHOLDER, "s3://", 1))
    return {name: _rewrite_for_s3(value) for name, value in spec.items()}
