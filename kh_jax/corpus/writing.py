"""Writes records as TFDS shards, and the TFDS metadata that joins the shards into one dataset."""

import hashlib
import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kh_jax import storage
from kh_jax.corpus.store import LIST_FIELDS, TEXT_FIELDS, encode
from kh_jax.reading.record import Record
from kh_jax.reading.tfds import import_tfds
from kh_jax.storage import checksums

_NAME = "corpus"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"


@dataclass(frozen=True)
class Shard:
    """One ArrayRecord file, with its number of `records` and their `size` in bytes.

    `digests` concatenates a hash of each record, so that the corpus's fingerprint, a hash of all its records,
    does not depend on the sharding.
    """

    location: str
    split: str
    records: int
    size: int
    digests: bytes
    sha256: str


def write_shards(records: Iterable[tuple[str, Record]], prefix: str) -> list[Shard]:
    """Writes (split, record) pairs to one shard for each split, at the path `prefix`.SPLIT."""
    remote, shards = storage.is_remote(prefix), []
    with tempfile.TemporaryDirectory(dir=None if remote else Path(prefix).parent) as folder:
        try:
            digests, sizes = _write(records, folder)
        except RuntimeError as error:  # How ArrayRecord reports a full disk.
            if folder not in str(error):
                raise
            raise OSError(f"Could not write the corpus ({error}). Free some disk.") from None
        for split, record_hashes in digests.items():
            file, location = Path(folder, split), f"{prefix}.{split}"
            count, sha256 = len(record_hashes) // 8, checksums.digest(file)
            shards.append(Shard(location, split, count, sizes[split], bytes(record_hashes), sha256))
            (storage.copy_file if remote else Path.replace)(file, location)
    return shards


def _write(records: Iterable[tuple[str, Record]], folder: str) -> tuple[dict[str, bytearray], Counter[str]]:
    """Writes a file for each split. Returns each one's concatenated record hashes and size in bytes."""
    from array_record.python.array_record_module import ArrayRecordWriter

    writers, digests, sizes = {}, defaultdict[str, bytearray](bytearray), Counter[str]()
    for split, record in records:
        if split not in writers:
            writers[split] = ArrayRecordWriter(f"{folder}/{split}", "group_size:1")
        example = encode(record)
        writers[split].write(example)
        digests[split] += hashlib.sha256(json.dumps(vars(record), sort_keys=True).encode()).digest()[:8]
        sizes[split] += len(example)
    for writer in writers.values():
        writer.close()
    return digests, sizes


def shard_name(split: str, number: int) -> str:
    return f"{_NAME}-{split}.array_record-{number:05d}"


def write_metadata(shards: Mapping[str, Sequence[Shard]], folder: Path) -> None:
    """Writes the metadata with which `tfds.builder_from_directory` can open the folder."""
    tfds = import_tfds()
    features = {name: tfds.features.Text() for name in TEXT_FIELDS}
    features |= {name: tfds.features.Sequence(tfds.features.Text()) for name in LIST_FIELDS}
    identity = tfds.core.DatasetIdentity(_NAME, tfds.core.Version("1.0.0"), str(folder), "kh_jax")
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    info.set_file_format("array_record")
    splits = [
        tfds.core.SplitInfo(
            name=split,
            shard_lengths=[shard.records for shard in parts],
            num_bytes=sum(shard.size for shard in parts),
            filename_template=tfds.core.ShardedFileTemplate(
                data_dir=folder,
                template=_TEMPLATE,
                dataset_name=_NAME,
                split=split,
                filetype_suffix="array_record",
            ),
        )
        for split, parts in shards.items()
    ]
    info.set_splits(tfds.core.SplitDict(splits))
    info.write_to_directory(folder)


def fingerprint(shards: Mapping[str, Sequence[Shard]]) -> str:
    digest = hashlib.sha256()
    for split, parts in shards.items():
        digest.update(f"{split} {sum(shard.records for shard in parts)}".encode())
        digest.update(b"".join(shard.digests for shard in parts))
    return digest.hexdigest()[:32]
