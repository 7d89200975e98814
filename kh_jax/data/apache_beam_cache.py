"""A corpus's token cache, written in parts on Apache Beam. The bytes are those of the seqio Task.

Workers call the featuriser that the Task calls, so they need no TensorFlow.
"""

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
from kh_jax.data.cache_files import CACHED_SPLITS, FILES, CacheRequest, write_examples, write_manifest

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
    featurizer = request.featurizer()
    records = Corpus.open(request.corpus or "").records(part.split)
    counts: Counter[str] = Counter()

    def examples() -> Iterator[dict[str, list[int]]]:
        for first in numbers[::_BATCH]:
            yield from featurizer.examples(records[first : min(first + _BATCH, numbers.stop)], counts)

    with tempfile.TemporaryDirectory() as scratch:
        write_examples(examples(), Path(scratch, "part"))
        for name in FILES:
            storage.copy_file(Path(scratch, "part", name), f"{part.out}/{name}")
    return counts


def _join(parts: Sequence[str], folder: Path) -> None:
    """Each part counts its `starts` from zero, so they are shifted by the ids that came before."""
    write_examples([], folder)
    for name in FILES:
        with (folder / name).open("ab") as joined:
            before = 0
            for part in parts:
                with (storage.path(part) / name).open("rb") as reader:
                    if name.endswith(".starts"):
                        starts = np.frombuffer(reader.read(), np.int64) + before
                        joined.write(starts[1:].tobytes())
                        before = starts[-1]
                    else:
                        shutil.copyfileobj(reader, joined, 1 << 23)
