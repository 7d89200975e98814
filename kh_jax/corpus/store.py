"""A stored corpus: a TFDS dataset in ArrayRecord files, with a manifest and an IDF table beside it."""

import bisect
import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import filelock

from kh_jax import storage
from kh_jax.errors import UserError
from kh_jax.keyphrases.tfidf import Idf
from kh_jax.reading.record import Record
from kh_jax.storage import checksums, migrations
from kh_jax.storage.file_names import CORPUS_MANIFEST

# The default limit on the number of a split's articles that are evaluated. See `Corpus.evaluation_limit`.
DEFAULT_EVALUATION_LIMIT = 2000
IDF_FILE = "idf.bin"
TEXT_FIELDS = ("id", "article", "headline", "date")
# `Record.columns` is stored as "column_names" and "column_values", since TFDS has no feature for a dictionary
# with arbitrary keys.
LIST_FIELDS = ("references", "keyphrases", "queries", "extracts", "column_names", "column_values")


@dataclass(frozen=True)
class Corpus:
    """A corpus that `prepare` has written. Open one with `Corpus.open`.

    Attributes:
        splits: the number of records in each split.
        fingerprint: a hash that depends only on the records, their splits and their order.
        keyphrase_source: where the keyphrases came from: "column" (of the input), "clicks" (a click log's
            search queries), "headline" (phrases of the headline) or "none".
        has_extracts: whether the records hold extractive summaries of their articles.
        one_sentence_share: the share of sampled articles that are a single sentence.
        manifest: the whole manifest, which also says what was dropped and why.
    """

    location: str
    splits: dict[str, int]
    fingerprint: str
    keyphrase_source: str
    has_extracts: bool
    has_queries: bool
    one_sentence_share: float
    manifest: dict[str, Any] = field(repr=False)

    @classmethod
    def open(cls, location: storage.PathLike) -> "Corpus":
        folder = storage.path(location)
        try:
            manifest = migrations.read_manifest(folder / CORPUS_MANIFEST, "corpus")
        except UserError as error:
            if folder.is_dir() and (folder / CORPUS_MANIFEST).exists():
                raise
            raise UserError(f"{error} Make one with `kh-jax prepare FILE --out CORPUS`.") from None
        # A shard is checked when it is first read.
        checksums.verify(folder, skip=(name for name in checksums.read(folder) if ".array_record-" in name))
        try:
            return cls(
                location=str(folder),
                splits=manifest["splits"],
                fingerprint=manifest["fingerprint"],
                keyphrase_source=manifest["keyphrase_source"],
                has_extracts=manifest["has_extracts"],
                has_queries=manifest["has_queries"],
                one_sentence_share=manifest["statistics"]["one_sentence_share"],
                manifest=manifest,
            )
        except KeyError as error:
            raise UserError(f"{folder / CORPUS_MANIFEST} lacks {error}. Prepare the corpus again.") from None

    @property
    def language(self) -> str:
        return self.manifest["language"]

    @property
    def columns(self) -> list[str]:
        """The names of the extra features in the training records' `Record.columns`."""
        return self.manifest["columns"]

    def evaluation_limit(self, split: str) -> int | None:
        """Returns how many of the split's articles are evaluated by default, or None for all.

        A split that `prepare` sized as a percentage of the corpus can be arbitrarily large, so it has a
        limit. Its articles are sorted by their hashes, so the first ones are a random sample.
        """
        return DEFAULT_EVALUATION_LIMIT if split in self.manifest["sampled_splits"] else None

    def records(self, split: str) -> Sequence[Record]:
        if split not in self.splits:
            raise UserError(
                f"{self.location} has no {split} split; it has {', '.join(self.splits)}. Choose one of "
                "those, or prepare it again with that split."
            )
        return _Records(self, self.manifest["shards"][split])

    def idf(self) -> Idf:
        """Document frequencies of the training articles."""
        return Idf.from_bytes((storage.path(self.location) / IDF_FILE).read_bytes())

    def local_file(self, name: str) -> str:
        """Returns a local path for the corpus's file `name`, after verifying its checksum.

        ArrayRecord needs to seek, so a file in an object store is first copied to this machine's cache.
        """
        file = source = storage.path(self.location) / name
        expected = checksums.read(self.location).get(name)
        if storage.is_remote(source):
            key = hashlib.sha256(f"{self.location} {self.fingerprint} {self.manifest['shards']}".encode())
            file = storage.path(storage.cache_folder(f"corpora/{key.hexdigest()[:24]}") / name)
            with filelock.FileLock(f"{file}.lock"):  # Several workers may want one file.
                if file.exists() and checksums.matches(file, expected):
                    return str(file)
                with storage.scratch_folder(file.parent) as scratch:
                    storage.copy_file(source, scratch / name)
                    os.replace(scratch / name, file)
        if not checksums.matches(file, expected):
            raise checksums.damaged(self.location, name)
        return str(file)


class _Records(Sequence[Record]):
    """The records of one split. Shards are opened when first read, so a host fetches only those it needs."""

    _MAX_OPEN_SHARDS = 128

    def __init__(self, corpus: Corpus, shards: dict[str, int]) -> None:
        self._corpus = corpus
        self._names = list(shards)
        self._starts = [0, *itertools.accumulate(shards.values())]
        self._readers: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_readers": {}}

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...
    def __getitem__(self, index: int | slice) -> Record | list[Record]:
        selected = range(len(self))[index]
        if isinstance(selected, int):
            return next(self._iterate(selected, selected + 1))
        if selected.step == 1:
            return list(self._iterate(selected.start, selected.stop))
        return [self[position] for position in selected]

    def __iter__(self) -> Iterator[Record]:
        return self._iterate(0, len(self))

    def _iterate(self, first: int, stop: int) -> Iterator[Record]:
        while first < stop:
            shard = bisect.bisect_right(self._starts, first) - 1
            count = min(256, stop - first, self._starts[shard + 1] - first)
            yield from self._read(shard, first - self._starts[shard], count)
            first += count

    def _read(self, shard: int, first: int, count: int) -> list[Record]:
        from array_record.python.array_record_module import ArrayRecordReader

        name = self._names[shard]
        try:
            if (reader := self._readers.get(shard)) is None:
                if len(self._readers) >= self._MAX_OPEN_SHARDS:
                    self._readers.clear()
                options = "readahead_buffer_size:0,max_parallelism:0"
                reader = ArrayRecordReader(
                    self._corpus.local_file(name), options, file_reader_buffer_size=1 << 15
                )
                self._readers[shard] = reader
            return [_decode(example) for example in reader.read(list(range(first, first + count)))]
        except (RuntimeError, IndexError) as error:
            raise UserError(
                f"{self._corpus.location}/{name} is missing or damaged ({error}). Prepare the corpus again."
            ) from None


def to_fields(record: Record) -> dict[str, Any]:
    """Returns the record as a dictionary with the keys `TEXT_FIELDS` and `LIST_FIELDS`."""
    fields = dict(vars(record))
    columns = fields.pop("columns")
    return fields | {"column_names": list(columns), "column_values": list(columns.values())}


def from_fields(fields: dict[str, Any]) -> Record:
    values: dict[str, Any] = {name: fields[name] for name in TEXT_FIELDS} | {
        name: tuple(fields[name]) for name in LIST_FIELDS
    }
    columns = dict(zip(values.pop("column_names"), values.pop("column_values"), strict=True))
    return Record(**values, columns=columns)


# `encode` and `_decode` use the proto directly. TFDS's functions go through NumPy, and are several times
# slower.
def encode(record: Record) -> bytes:
    from tensorflow_datasets.proto import tf_example_pb2

    example = tf_example_pb2.Example()
    for name, value in to_fields(record).items():
        texts = [value] if name in TEXT_FIELDS else value
        example.features.feature[name].bytes_list.value.extend([text.encode() for text in texts])
    return example.SerializeToString(deterministic=True)


def _decode(serialized: bytes) -> Record:
    from tensorflow_datasets.proto import tf_example_pb2

    features = tf_example_pb2.Example.FromString(serialized).features.feature
    texts = {name: b"".join(features[name].bytes_list.value).decode() for name in TEXT_FIELDS}
    lists = {name: [item.decode() for item in features[name].bytes_list.value] for name in LIST_FIELDS}
    return from_fields(texts | lists)
