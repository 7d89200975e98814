"""Writes records as TFDS shards, and the TFDS metadata that joins the shards into one dataset."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kh_jax import checksums, storage
from kh_jax.corpus.store import LIST_FIELDS, TEXT_FIELDS
from kh_jax.reading.record import Record
from kh_jax.reading.tfds import import_tfds

_NAME = "corpus"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"


@dataclass(frozen=True)
class Shard:
    """`digests` joins a hash of each record, so that a fingerprint need not depend on the sharding."""

    location: str
    split: str
    records: int
    size: int
    digests: bytes
    sha256: str


def _dataset_info(folder: storage.PathLike) -> Any:
    tfds = import_tfds()
    features = {name: tfds.features.Text() for name in TEXT_FIELDS}
    features |= {name: tfds.features.Sequence(tfds.features.Text()) for name in LIST_FIELDS}
    identity = tfds.core.DatasetIdentity(_NAME, tfds.core.Version("1.0.0"), str(folder), "kh_jax")
    return tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))


def write_shards(records: Iterable[tuple[str, Record]], prefix: str) -> list[Shard]:
    """Writes one shard, named `prefix` and the split, for each split that has records."""
    remote = storage.is_remote(prefix)
    with tempfile.TemporaryDirectory(dir=None if remote else Path(prefix).parent) as folder:
        info = _dataset_info(folder)
        try:
            digests = _write(records, info)
        except RuntimeError as error:  # How ArrayRecord reports a full disk.
            if "array_record" not in str(error):
                raise
            raise OSError(f"Could not write the corpus ({error}). Free some disk.") from None
        shards = []
        for split, joined in digests.items():
            (file,) = Path(folder).glob(f"{_NAME}-{split}.*")
            shard = Shard(
                f"{prefix}.{split}",
                split,
                len(joined) // 8,
                info.splits[split].num_bytes,
                bytes(joined),
                checksums.digest(file),
            )
            (storage.copy_file if remote else Path.replace)(file, shard.location)
            shards.append(shard)
        return shards


def _write(records: Iterable[tuple[str, Record]], info: Any) -> dict[str, bytearray]:
    """Returns each split's joined record hashes."""
    writer = import_tfds().core.SequentialWriter(info, 1 << 62, file_format="array_record")
    digests: dict[str, bytearray] = {}
    batch: dict[str, list[dict[str, Any]]] = {}
    for number, (split, record) in enumerate(records, 1):
        if split not in digests:
            writer.initialize_splits([split])
            digests[split] = bytearray()
        digests[split] += hashlib.sha256(json.dumps(vars(record), sort_keys=True).encode()).digest()[:8]
        batch.setdefault(split, []).append(vars(record))
        if number % 1000 == 0:  # Each call rewrites the metadata.
            writer.add_examples(batch)
            batch = {}
    writer.add_examples(batch)
    writer.close_all()
    return digests


def shard_name(split: str, number: int) -> str:
    return f"{_NAME}-{split}.array_record-{number:05d}"


def write_metadata(shards: Mapping[str, Sequence[Shard]], folder: Path) -> None:
    """After this, `tfds.builder_from_directory` opens the folder."""
    tfds = import_tfds()
    info = _dataset_info(folder)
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
        for shard in parts:
            digest.update(shard.digests)
    return digest.hexdigest()[:32]
