"""What S3 needs beyond epath's file operations: conditional writes for locks, and an address for TensorStore.

Credentials, the region and the endpoint come from AWS's own variables and files, such as `AWS_ENDPOINT_URL`.
"""

import concurrent.futures
import contextlib
import os
import uuid
from typing import Any

from kh_jax.errors import UserError, http_status

# A server refuses a conditional write with the first status, and one that races another with the second.
_CONDITION_FAILED = (412, 409)
_RIVALS = 8
_CHECKED_BUCKETS: set[str] = set()


def _client() -> Any:
    import fsspec

    return fsspec.filesystem("s3")


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def tensorstore_spec(url: str) -> dict[str, Any]:
    """The same place for TensorStore, which reads AWS's credentials by itself, and not its endpoint."""
    (bucket, key), settings = _split(url), _client().s3.meta
    # By default it only imitates conditional writes on other servers than Amazon's, and on some it then
    # retries for ever. A job writes only where `check_server` has found them to work.
    spec = {"driver": "s3", "bucket": bucket, "path": key, "use_conditional_write": True}
    if os.environ.get("AWS_ACCESS_KEY_ID"):  # This spares a page of errors about AWS's absent files.
        spec["aws_credentials"] = {"type": "environment"}
    if settings.endpoint_url.endswith("amazonaws.com") and ".vpce." not in settings.endpoint_url:
        return spec
    region = settings.region_name if settings.region_name not in (None, "aws-global") else "us-east-1"
    return spec | {"endpoint": settings.endpoint_url.rstrip("/"), "aws_region": region}


def remove_empty_folders(url: str) -> None:
    """Amazon's S3 has no folders, but some servers keep one whose objects are gone. It would still exist."""
    for folder, _, _ in list(_client().walk(url, topdown=False)):
        bucket, key = _split(folder)
        _client().call_s3("delete_object", Bucket=bucket, Key=f"{key}/")


class ConditionalStore:
    """A folder's objects, each written only if it still has the version that was read. The version of an
    absent object is None."""

    def __init__(self, folder_url: str) -> None:
        self._bucket, self._prefix = _split(folder_url)

    def _call(self, method: str, name: str, **arguments: Any) -> Any:
        return _client().call_s3(method, Bucket=self._bucket, Key=self._prefix + name, **arguments)

    def read(self, name: str) -> tuple[bytes, Any]:
        from fsspec.asyn import sync

        try:
            found = self._call("get_object", name)
        except FileNotFoundError:
            return b"", None
        return sync(_client().loop, found["Body"].read), found["ETag"]

    def write(self, name: str, content: bytes | None, version: Any) -> bool:
        """Whether the object had that version, and so was written. None deletes it."""
        if content is None:
            # Few servers make a delete conditional. So the holder first extends its lease.
            if is_holder := self.write(name, self.read(name)[0] + b" ", version):
                self._call("delete_object", name)
            return is_holder
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            self._call("put_object", name, Body=content, **condition)
        except OSError as error:
            if http_status(error) in _CONDITION_FAILED or (version and isinstance(error, FileNotFoundError)):
                return False
            raise
        return True

    def check_server(self) -> None:
        """Some S3-compatible servers accept a write's condition and ignore it, which would let two jobs hold
        one lock. So several writes race for one object, once for each bucket, and only one may win."""
        if self._bucket in _CHECKED_BUCKETS:
            return
        name = f".lock-{uuid.uuid4().hex}"

        def winners(version: Any) -> int:
            with concurrent.futures.ThreadPoolExecutor(_RIVALS) as pool:
                return sum(pool.map(lambda _: self.write(name, uuid.uuid4().bytes, version), range(_RIVALS)))

        try:
            # All may lose a race, by conflicting with each other. So a last write has no rival.
            has_one_winner = winners(None) <= 1 and winners(self.read(name)[1]) <= 1
            is_safe = has_one_winner and self.write(name, b"", self.read(name)[1])
        except OSError as error:
            if http_status(error) != 501:  # Not implemented.
                raise
            is_safe = False
        finally:
            with contextlib.suppress(Exception):
                self._call("delete_object", name)
        if not is_safe:
            raise UserError(
                f"The server of s3://{self._bucket} does not enforce conditional writes (If-Match and "
                "If-None-Match), so two jobs could overwrite each other there. Upgrade it, or write to a "
                "shared disk. Reading from it is safe."
            )
        _CHECKED_BUCKETS.add(self._bucket)
