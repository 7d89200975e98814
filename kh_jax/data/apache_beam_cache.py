"""A corpus's token cache, written in parts on Apache Beam. The bytes are those that one process writes."""

import contextlib
import shutil
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kh_jax import storage
from kh_jax.corpus import runners
from kh_jax.corpus.store import Corpus
from kh_jax.data.cache_files import CACHED_SPLITS, NAMES, CacheRequest, write_manifest, write_records

RECORDS_PER_PART = 50_000
_BATCH = 256


class _Part(NamedTuple):
    request: CacheRequest
    split: str
    numbers: range
    out: str


def write_on_beam(request: CacheRequest, folder: Path, options: Sequence[str]) -> None:
    """`options` are Beam's, as on a command line."""
    runners.require_beam()
    corpus = Corpus.open(request.corpus or "")
    with _work_folder(corpus) as work:
        parts = [
            _Part(request, split, range(size)[first : first + RECORDS_PER_PART], f"{work}/{split}-{first}")
            for split, size in corpus.splits.items()
            if split in CACHED_SPLITS
            for first in range(0, size, RECORDS_PER_PART)
        ]
        counts = runners.map_on_beam(_write_part, parts, options, f"{work}/job")
        splits = {}
        for split in {part.split for part in parts}:
            own = [number for number, part in enumerate(parts) if part.split == split]
            _join([parts[number].out for number in own], folder / f"0-{split}")
            total: Counter[str] = sum((counts[number] for number in own), Counter())
            splits[split] = [{"folder": f"0-{split}", "rate": 1.0, "counts": dict(total)}]
    write_manifest(folder, splits, {})


@contextlib.contextmanager
def _work_folder(corpus: Corpus) -> Iterator[Any]:
    """A place that the workers can reach, as they can the corpus: a remote cache, or else beside it."""
    parent = storage.remote_cache("staging") or storage.path(corpus.location).parent
    work = parent / f"tokens.{uuid.uuid4().hex}.partial"
    work.mkdir(parents=True)
    try:
        yield work
    finally:
        work.rmtree(missing_ok=True)


def _write_part(part: _Part) -> Counter[str]:
    request, numbers = part.request, part.numbers
    records = Corpus.open(request.corpus or "").records(part.split)
    batches = (records[first : min(first + _BATCH, numbers.stop)] for first in numbers[::_BATCH])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "part")
        counts = write_records((each for batch in batches for each in batch), request.featurizer(), folder)
        for file in folder.iterdir():
            storage.copy_file(file, f"{part.out}/{file.name}")
    return Counter(counts)


def _join(parts: Sequence[str], folder: Path) -> None:
    """Each part counts its `starts` from zero, so they are shifted by the ids that came before."""
    # A part with no example does not know the features.
    filled = [part for part in parts if storage.path(f"{part}/lengths").stat().length] or parts[:1]
    storage.copy_file(f"{filled[0]}/{NAMES}", folder / NAMES)
    for name in storage.names_in(filled[0]) - {NAMES}:
        with (folder / name).open("wb") as joined:
            before = 0
            for number, part in enumerate(parts if name == "all_articles" else filled):
                with (storage.path(part) / name).open("rb") as reader:
                    if name.endswith(".starts"):
                        starts = np.frombuffer(reader.read(), np.int64) + before
                        joined.write(starts[min(number, 1) :].tobytes())
                        before = starts[-1]
                    else:
                        shutil.copyfileobj(reader, joined, 1 << 23)
