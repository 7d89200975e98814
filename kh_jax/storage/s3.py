"""What S3 needs beyond epath's file operations: conditional writes for locks, and a TensorStore spec.

Credentials, the region and the endpoint come from AWS's usual variables and files, such as
`AWS_ENDPOINT_URL`.
"""

import concurrent.futures
import contextlib
import os
import uuid
from typing import Any

from kh_jax.errors import UserError, http_status

# 412: the write's condition did not hold. 409: the write raced with another.
_CONDITION_FAILED = (412, 409)
_RACING_WRITERS = 8
_CHECKED_BUCKETS: set[str] = set()


def _client() -> Any:
    import fsspec

    return fsspec.filesystem("s3")


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def tensorstore_spec(url: str) -> dict[str, Any]:
    """Returns TensorStore's kvstore spec for `url`.

    TensorStore finds AWS's credentials by itself, but has to be told a custom endpoint.
    """
    (bucket, key), settings = _split(url), _client().s3.meta
    # By default TensorStore only emulates conditional writes on servers other than Amazon's, and on some it
    # then retries for ever. Real ones are safe, since a job writes only where `check_server` has passed.
    spec = {"driver": "s3", "bucket": bucket, "path": key, "use_conditional_write": True}
    if os.environ.get("AWS_ACCESS_KEY_ID"):  # Avoids many logged errors about missing credential files.
        spec["aws_credentials"] = {"type": "environment"}
    if settings.endpoint_url.endswith("amazonaws.com") and ".vpce." not in settings.endpoint_url:
        return spec
    region = settings.region_name if settings.region_name not in (None, "aws-global") else "us-east-1"
    return spec | {"endpoint": settings.endpoint_url.rstrip("/"), "aws_region": region}


def remove_empty_folders(url: str) -> None:
    """Removes the empty folders under `url`, which some S3-compatible servers keep and report as existing."""
    for folder, _, _ in list(_client().walk(url, topdown=False)):
        bucket, key = _split(folder)
        _client().call_s3("delete_object", Bucket=bucket, Key=f"{key}/")


class ConditionalStore:
    """Reads and writes a folder's objects with compare-and-swap.

    A write succeeds only if the object still has the version that was read. A missing object's version is
    None.
    """

    def __init__(self, folder_url: str) -> None:
        self._bucket, self._prefix = _split(folder_url)

    def _call(self, method: str, name: str, **arguments: Any) -> Any:
        return _client().call_s3(method, Bucket=self._bucket, Key=self._prefix + name, **arguments)

    def read(self, name: str) -> tuple[bytes, Any]:
        from fsspec.asyn import sync

        try:
            response = self._call("get_object", name)
        except FileNotFoundError:
            return b"", None
        return sync(_client().loop, response["Body"].read), response["ETag"]

    def write(self, name: str, content: bytes | None, version: Any) -> bool:
        """Writes the object if it is still at `version`, and returns whether the write succeeded.

        A `content` of None deletes the object.
        """
        if content is None:
            # Few servers support a conditional delete. The object is a lock that expires if its version stays
            # the same for too long. Appending a space gives it a new version, so that no other job can take
            # it before the delete.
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
        """Raises unless the server enforces conditional writes. Each bucket is checked once in a process.

        Some S3-compatible servers accept a write's condition and ignore it, which would let two jobs hold one
        lock. So several writes race for one object, and at most one may win.
        """
        if self._bucket in _CHECKED_BUCKETS:
            return
        name = f".lock-{uuid.uuid4().hex}"

        def count_winners(version: Any) -> int:
            with concurrent.futures.ThreadPoolExecutor(_RACING_WRITERS) as pool:
                return sum(
                    pool.map(lambda _: self.write(name, uuid.uuid4().bytes, version), range(_RACING_WRITERS))
                )

        try:
            # All racing writes may fail by conflicting with each other. So a last write, made alone, checks
            # that one can succeed.
            has_one_winner = count_winners(None) <= 1 and count_winners(self.read(name)[1]) <= 1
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
