"""The two steps of `prepare` that process every record. Their jobs are independent, and can run anywhere.

`stage` reads, cleans and filters files into spools, which are temporary JSON Lines files. The caller then
assigns each record its final split, which may differ from its input file's split. `finish` adds keyphrases
and extracts to one spool's records and writes them as shards. An extract is an extractive summary of the
article.
"""

import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kh_jax import storage
from kh_jax.corpus import filters
from kh_jax.corpus.clicks import Mining, mine
from kh_jax.corpus.near_duplicates import five_grams
from kh_jax.corpus.splits import record_key
from kh_jax.corpus.store import from_fields, to_fields
from kh_jax.corpus.writing import Shard, write_shards
from kh_jax.keyphrases.derive import from_headline
from kh_jax.keyphrases.tfidf import Idf, rank_phrases
from kh_jax.reading.locations import Source
from kh_jax.reading.record import REJECTED, SPLITS, WEIGHT, Record
from kh_jax.reading.rows import BadRow, ReadOptions, Tally
from kh_jax.reading.sources import read_records, read_rows
from kh_jax.text.detection import detect_other_language
from kh_jax.text.languages import language_name
from kh_jax.text.words import contains_phrase

SPOOL_ROWS = 10_000
IN_OTHER_LANGUAGE = "article is written in "


@dataclass(frozen=True)
class StageJob:
    """The input of `stage`: some files of one split. The paths of its spools start with `prefix`."""

    sources: list[Source]
    split: int
    options: ReadOptions
    filter: str
    mining: Mining | None
    prefix: str
    unlabelled: bool
    language: str


@dataclass(frozen=True)
class Spool:
    """A temporary JSON Lines file of records from one split's files.

    Attributes:
        keys: each record's `record_key`, concatenated. A key holds hashes of the article and the headline,
            which identify duplicates and decide the split.
        grams: the path of a file with each record's `five_grams`, concatenated.
        gram_counts: [rows], each record's number of 5-grams.
        has_keyphrases, has_queries: whether any record has some.
    """

    location: str
    split: int
    keys: bytes
    grams: str
    gram_counts: np.ndarray
    dates: list[str]
    has_keyphrases: bool
    has_queries: bool


@dataclass(frozen=True)
class FinishJob:
    """The input of `finish`.

    Attributes:
        spool: the path of the spool.
        splits: [rows], each row's split, or a negative number if it is dropped.
        keyphrases: where keyphrases come from, as in `Corpus.keyphrase_source`.
        idf: the path of the serialised `Idf`.
    """

    spool: str
    splits: np.ndarray
    keyphrases: str
    idf: str
    extracts: bool
    extract_workers: int | None
    language: str


def stage(job: StageJob) -> tuple[list[Spool], Tally]:
    tally = Tally()
    records = _usable_records(job, tally)
    spools: list[Spool] = []
    for first in records:
        part = itertools.chain([first], itertools.islice(records, SPOOL_ROWS - 1))
        spools.append(_write_spool(part, f"{job.prefix}-{len(spools)}", job.split))
    return spools, tally


def _write_spool(records: Iterator[Record], location: str, split: int) -> Spool:
    keys, grams, dates, has_keyphrases, has_queries = bytearray(), [], [], False, False
    with storage.path(location).open("wb") as file:
        for record in records:
            file.write(json.dumps(to_fields(record)).encode() + b"\n")
            keys += record_key(record)
            grams.append(five_grams(record.article))
            dates.append(record.date)
            has_keyphrases |= bool(record.keyphrases)
            has_queries |= bool(record.queries)
    storage.write_bytes(grams_file := f"{location}.grams", np.concatenate(grams).tobytes())
    counts = np.array(list(map(len, grams)))
    return Spool(location, split, bytes(keys), grams_file, counts, dates, has_keyphrases, has_queries)


def _usable_records(job: StageJob, tally: Tally) -> Iterator[Record]:
    reason_to_drop = filters.FILTERS[job.filter]
    if job.mining:
        rows = read_rows(job.sources, job.options, tally)
        records = mine(rows, job.mining, tally, storage.path(job.prefix).parent)
        if job.filter == "keyaware":
            # Mining the click log has already checked that the article and headline contain the keyphrase.
            reason_to_drop = filters.keyaware_lengths
    else:
        records = read_records(job.sources, job.options, tally, need_headline=not job.unlabelled)
    for record in records:
        if isinstance(record, BadRow):
            tally.drop_bad(record)
        elif record.article.casefold().rstrip(".") == record.headline.casefold().rstrip("."):
            tally.dropped["article is only its headline"] += 1
        elif float(record.columns.get(WEIGHT, 1)) == 0:
            tally.dropped["weight is 0"] += 1
        elif detected := detect_other_language(record.article, job.language):
            tally.dropped[IN_OTHER_LANGUAGE + language_name(detected)] += 1
        elif reason := reason_to_drop(record):
            tally.dropped[reason] += 1
        else:
            yield record


def read_spool(location: str, mask: np.ndarray) -> Iterator[Record]:
    """Yields the records for which `mask` [rows] is true."""
    with storage.path(location).open("rb") as file:
        for line in itertools.compress(file, mask):
            yield from_fields(json.loads(line))


def finish(job: FinishJob) -> tuple[list[Shard], Counter[str]]:
    """Writes one spool's shards. Returns them, and the number of records that were changed, by reason."""
    changed: Counter[str] = Counter()
    idf = Idf.from_bytes(storage.path(job.idf).read_bytes())
    kept = job.splits >= 0
    records = (_with_keyphrases(record, job, idf, changed) for record in read_spool(job.spool, kept))
    finished = _with_extracts(records, job) if job.extracts else records
    splits = (SPLITS[split] for split in job.splits[kept])
    return write_shards(zip(splits, finished, strict=True), job.spool), changed


def _with_keyphrases(record: Record, job: FinishJob, idf: Idf, changed: Counter[str]) -> Record:
    source, language = job.keyphrases, job.language
    if source == "none":
        return dataclasses.replace(record, keyphrases=())
    phrases = (
        from_headline(record.headline, record.article, language)
        if source == "headline"
        else record.keyphrases
    )
    if source == "headline" and (rejected := record.columns.get(REJECTED)):
        # In a preference pair, prefer keyphrases that the rejected headline contains too. Otherwise the model
        # could tell the better headline by the keyphrase alone.
        phrases = [phrase for phrase in phrases if contains_phrase(rejected, phrase, language)] or phrases
    if not phrases:
        changed["no keyphrase, so given the top TF-IDF phrase"] += 1
        phrases = rank_phrases(record.article, idf, language=language)[:1] or [record.article.split()[0]]
    return dataclasses.replace(record, keyphrases=tuple(phrases))


def _with_extracts(records: Iterator[Record], job: FinishJob) -> Iterator[Record]:
    from kh_jax.extractive.parallel import extract_all

    records, ahead = itertools.tee(records)
    extracts = extract_all(
        (record.article for record in ahead), workers=job.extract_workers, language=job.language
    )
    for record, texts in zip(records, extracts, strict=True):
        yield dataclasses.replace(record, extracts=tuple(texts))
