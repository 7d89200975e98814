"""Lets Orbax read and write arrays on S3.

TensorStore, which stores Orbax's arrays, has an S3 driver. But Orbax gives it only local and gs:// places,
and has no public way to add another. So this module reaches into Orbax, and no other does. The files are the
same in every store, so a run can be copied between them. tests/scale/test_s3.py guards it.
"""

import functools
import os
from typing import Any

from kh_jax import storage

# It keeps Orbax's paths away from TensorFlow, so it comes first.
from kh_jax.storage import s3

# isort: split
from orbax.checkpoint._src.serialization import tensorstore_utils

# Orbax builds its specification for a folder below this one, which is then replaced.
_PLACEHOLDER = "/kh_jax-s3/"


@functools.cache
def install() -> None:
    """Other places than s3:// are left as they are."""
    build = tensorstore_utils.build_kvstore_tspec

    @functools.wraps(build)
    def build_for_s3_too(directory: Any, *arguments: Any, **options: Any) -> Any:
        if not os.fspath(directory).startswith("s3://"):
            return build(directory, *arguments, **options)
        local = str(storage.path(directory)).replace("s3://", _PLACEHOLDER, 1)
        return _on_s3(build(local, *arguments, **options))

    tensorstore_utils.build_kvstore_tspec = build_for_s3_too


def _on_s3(spec: Any) -> Any:
    if isinstance(spec, list):
        return list(map(_on_s3, spec))
    if not isinstance(spec, dict):
        return spec
    if spec.get("driver") == "file" and spec.get("path", "").startswith(_PLACEHOLDER):
        return s3.tensorstore_spec(spec["path"].replace(_PLACEHOLDER, "s3://", 1))
    return {name: _on_s3(value) for name, value in spec.items()}
