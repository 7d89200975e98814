import json

import pytest
import tensorstore
from etils.epath import backend
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

from kh_jax import storage
from kh_jax.corpus.prepare import prepare
from kh_jax.errors import UserError
from kh_jax.storage import locks


class Bucket(MemoryFileSystem):
    """As an object store does, it has no appends and no empty folders."""

    protocol = "gs"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))

    def glob(self, path, **options):
        return [match.lstrip("/") for match in super().glob(path, **options)]

    def mkdir(self, path, **options):
        pass

    def _open(self, path, mode="rb", **options):
        assert "a" not in mode
        return super()._open(path, mode, **options)


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    store = Bucket(skip_instance_cache=True)
    store.store = {}
    local = LocalFileSystem()
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: store if "://" in str(path) else local)
    # Leases go through TensorStore, which must not look for a real bucket either.
    store.leases = tensorstore.KvStore.open("memory://").result()
    monkeypatch.setattr(locks, "_open_store", lambda url: store.leases / url.removeprefix("gs://"))
    monkeypatch.setattr("kh_jax.storage.outputs._LEASE_SECONDS", 1)
    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setenv("KH_JAX_CACHE", str(tmp_path / "cache"))
    return store


@pytest.mark.parametrize("beam", [None, pytest.param(["--runner=FnApiRunner"], marks=pytest.mark.slow)])
def test_files_and_corpus_may_be_in_an_object_store(bucket, tmp_path, beam):
    if beam:
        pytest.importorskip("apache_beam")
    for part in range(2):
        rows = [{"text": f"The dam {part}-{n} burst today.", "title": "Dam bursts"} for n in range(15)]
        content = "".join(json.dumps(row) + "\n" for row in rows).encode()
        bucket.pipe(f"gs://news/in/{part}.jsonl", content)
        (tmp_path / f"{part}.jsonl").write_bytes(content)
    local = prepare([str(tmp_path / "*.jsonl")], tmp_path / "corpus")
    remote = prepare(["gs://news/in/*.jsonl"], "gs://news/corpus", beam=beam)
    assert (remote.location, remote.fingerprint) == ("gs://news/corpus", local.fingerprint)
    assert list(remote.records("train")) == list(local.records("train"))
    assert remote.idf().to_bytes() == local.idf().to_bytes()
    assert {name.split("/")[2] for name in bucket.store} == {"in", "corpus"}
    assert not any((tmp_path / "cache" / "staging").iterdir())
    with pytest.raises(UserError, match="already exists"):
        prepare(["gs://news/in"], "gs://news/corpus")


def test_an_output_in_a_bucket_has_one_writer_and_leaves_no_lease(bucket):
    with storage.new_folder("gs://news/out", "last") as folder, storage.lock_output("gs://news/a.csv"):
        (folder / "last").write_text("first")
        with pytest.raises(locks.LockHeld), storage.new_folder("gs://news/out", "last"):
            pass
        with pytest.raises(locks.LockHeld, match=r"news/a\.csv"), storage.lock_output("gs://news/a.csv"):
            pass
    assert list(bucket.store) == ["/news/out/last"] and not bucket.leases.list().result()


def test_a_killed_upload_is_cleared_once_its_lease_lapses(bucket):
    bucket.leases["news/out/.lock"] = json.dumps({"owner": "killed", "host": "h", "seconds": 0.1})
    storage.begin_move("gs://news/out", ["shard"], "last")
    for name in ("shard", f"{storage.partial_name('work')}/spool"):
        bucket.pipe(f"gs://news/out/{name}", b"old")
    with storage.new_folder("gs://news/out", "last") as folder:
        (folder / "last").write_text("new")
    assert list(bucket.store) == ["/news/out/last"]


def test_a_job_that_lost_its_lease_writes_and_removes_nothing(bucket):
    with pytest.raises(UserError, match="took over"), storage.new_folder("gs://news/out", "last") as folder:
        (folder / "last").write_text("stale")
        bucket.leases["news/out/.lock"] = json.dumps({"owner": "other", "host": "h", "seconds": 9})
        bucket.pipe(others := f"/news/out/{storage.partial_name('work')}/spool", b"")
    assert list(bucket.store) == [others]


def test_a_copy_that_fails_publishes_nothing(bucket, monkeypatch, tmp_path):
    uploads = []

    class Upload(AbstractBufferedFile):
        def _upload_chunk(self, final=False):
            uploads.append(final)

    def interrupt(reader, writer, size):
        writer.write(reader.read(1))
        raise KeyboardInterrupt

    (tmp_path / "a").write_text("whole")
    monkeypatch.setattr(bucket, "_open", lambda path, **_: Upload(bucket, path, "wb"))
    monkeypatch.setattr("shutil.copyfileobj", interrupt)
    with pytest.raises(KeyboardInterrupt):
        storage.copy_file(tmp_path / "a", "gs://news/a")
    assert not uploads
