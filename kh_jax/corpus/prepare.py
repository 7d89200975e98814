"""Builds a corpus from a user's files.

There are three steps. `staging.stage` reads, cleans and filters the files into spools, which are temporary
JSON Lines files. `split_spools` removes duplicates and gives each row a split. `staging.finish`
then adds keyphrases and writes the shards. The first and last steps can run on Apache Beam.
"""

import contextlib
import dataclasses
import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kh_jax import storage
from kh_jax.corpus import runners, store, writing
from kh_jax.corpus.clicks import Mining
from kh_jax.corpus.filters import FILTERS
from kh_jax.corpus.split_spools import Part, Splitting, split_spools
from kh_jax.corpus.splits import TEST, TRAIN, VALIDATION
from kh_jax.corpus.staging import IN_OTHER_LANGUAGE, FinishJob, Spool, StageJob, finish, read_spool, stage
from kh_jax.corpus.statistics import describe
from kh_jax.corpus.store import Corpus
from kh_jax.errors import UserError, did_you_mean
from kh_jax.keyphrases.tfidf import Idf
from kh_jax.reading.cells import to_record
from kh_jax.reading.locations import Source, find_sources, predefined_splits
from kh_jax.reading.record import REJECTED, SPLITS, WEIGHT, Record
from kh_jax.reading.rows import ReadOptions, Row, Tally
from kh_jax.reading.sources import read_rows
from kh_jax.storage import checksums, migrations
from kh_jax.storage.file_names import CORPUS_MANIFEST
from kh_jax.text.detection import infer_language
from kh_jax.text.languages import language_code, language_name
from kh_jax.version import __version__
from kh_jax.workers import map_on_cores

logger = logging.getLogger(__name__)

KEYPHRASE_CHOICES = ("auto", "column", "clicks", "headline", "none")
MAX_BAD_SHARE = 0.1
_ALWAYS_ALLOWED_BAD_ROWS = 5
_IDF_ARTICLES = 50_000
_DESCRIBED_ARTICLES = 2000
_BEAM_READERS = 1000
_LOCAL_WORKERS = 16

Locations = storage.PathLike | Sequence[storage.PathLike]


def prepare(
    sources: Locations,
    out: storage.PathLike,
    *,
    validation: Locations | None = None,
    test: Locations | None = None,
    validation_size: int | None = None,
    test_size: int | None = None,
    split_by: str = "hash",
    date_order: str | None = None,
    allow_near_duplicates: bool = False,
    keyphrases: str = "auto",
    filter: str | None = None,
    extracts: bool = False,
    options: ReadOptions | None = None,
    mining: Mining | None = None,
    max_bad_share: float = MAX_BAD_SHARE,
    beam: Sequence[str] | None = None,
    language: str | None = None,
    weight_column: str | None = None,
    rejected_column: str | None = None,
    keep: Sequence[str] = (),
    unlabelled: bool = False,
) -> Corpus:
    """Builds a corpus from `sources`, and returns it. The folder `out` appears complete or not at all.

    Args:
        sources: the training files, folders, patterns or `tfds:NAME`.
        out: the folder to create.
        validation, test: the files of that split. If neither is given, both splits are drawn from `sources`.
        validation_size, test_size: how many articles to draw from `sources`, instead of 5%.
        split_by: "hash" draws by a hash of each article's text, and "date" holds out the latest articles.
        date_order: "DMY", "MDY" or "YMD", for dates such as 03/04/2021 if no other row shows the order.
        allow_near_duplicates: let near-duplicates fall in different splits, as in a published benchmark.
        keyphrases: where keyphrases come from: "column", "clicks" (mined from a click log), "headline"
            (phrases that the headline shares with the article) or "none". "auto" chooses from the files'
            columns.
        filter: a paper's rules for which articles to keep: "keyaware" (Liu et al., 2020), "nyt" (Tan et al.,
            2017), "rush" (Rush et al., 2015) or "none". The default is "keyaware" for a click log and
            otherwise "none".
        extracts: also store each article's extractive summaries.
        options: the files' format, encoding and column names. By default they are detected.
        mining: how to mine a click log. The default is `Mining()`.
        max_bad_share: stop if a larger share of the rows is unreadable.
        beam: run on Apache Beam, with these pipeline options.
        language: the language code, for stop words, sentence ends and stems, here and in the runs that train
            on the corpus. By default it is detected. Articles that are clearly in another language are
            dropped. "mul" (multiple languages) keeps them all.
        weight_column: the column that holds each row's weight in the loss.
        rejected_column: the column that holds a worse headline, for `objectives/preference`.
        keep: further columns to store, for a custom objective.
        unlabelled: keep articles that have no headline, for `objectives/denoising`.
    """
    for name, value, choices in (("keyphrases", keyphrases, KEYPHRASE_CHOICES), ("filter", filter, FILTERS)):
        if value is not None and value not in choices:
            raise UserError(f"--{name} must be one of {', '.join(choices)}.{did_you_mean(value, choices)}")
    if not 0 <= max_bad_share <= 1:
        raise UserError(f"--max-bad-share is {max_bad_share}. Give a share from 0 to 1.")
    options = options or ReadOptions()
    options = dataclasses.replace(options, extra_columns=_extra_columns(weight_column, rejected_column, keep))
    # A benchmark's own evaluation files need no weights or rejected headlines.
    held_out_options = dataclasses.replace(options, needs_extra_columns=False)
    files, sizes = _plan_splits(
        sources, {VALIDATION: (validation, validation_size), TEST: (test, test_size)}, options.format
    )
    first_rows = _first_rows(files[TRAIN][0], options)
    language = _language(first_rows, language and language_code(language))
    splitting = Splitting(sizes, split_by, date_order, allow_near_duplicates, language, max_bad_share)
    if beam is not None:
        runners.require_beam()
        if any(source.location == "-" for group in files.values() for source in group):
            raise UserError("Beam's workers cannot read standard input. Save it to a file.")
    if keyphrases == "auto" and _is_click_log(first_rows):
        keyphrases = "clicks"
    mining = dataclasses.replace(mining or Mining(), language=language) if keyphrases == "clicks" else None
    filter = filter or ("keyaware" if mining else "none")

    with storage.new_folder(out, last=CORPUS_MANIFEST) as folder, _work_folder(folder, out, beam) as work:

        def run(function: Callable[[Any], Any], jobs: Sequence[Any], workers: int) -> list[Any]:
            if beam is not None:
                return runners.map_on_beam(function, jobs, beam, f"{work}/{function.__name__}")
            return list(map_on_cores(function, jobs, min(workers, len(jobs))))

        logger.info("Reading%s...", " and mining the click log" if mining else "")
        # A click log is mined by one reader, since an article's rows may be spread over all its files.
        num_readers = 1 if beam is None or mining else _BEAM_READERS
        stage_jobs = [
            # A benchmark's own evaluation files are never filtered.
            StageJob(
                reader_files,
                split,
                options if split == TRAIN else held_out_options,
                filter if split == TRAIN or mining else "none",
                mining,
                f"{work}/{split}-{n}",
                unlabelled,
                language,
            )
            for split, group in files.items()
            for n, reader_files in enumerate(_partition(group, num_readers))
        ]
        spools, tally = _merge_and_check(run(stage, stage_jobs, 1), stage_jobs, max_bad_share)
        keyphrases = _keyphrase_source(keyphrases, spools, _is_pipe(files[TRAIN][0]))
        spool_splits = split_spools(spools, splitting, tally, work)

        logger.info("Counting phrases and writing...")
        sample = _sample(spool_splits, _IDF_ARTICLES, [TRAIN])
        idf = Idf.fit((record.article for record in sample), language=language).to_bytes()
        storage.write_bytes(folder / store.IDF_FILE, idf)
        storage.write_bytes(f"{work}/idf", idf)
        finish_jobs = [
            FinishJob(
                location,
                splits,
                keyphrases,
                f"{work}/idf",
                extracts,
                None if beam is None else 1,  # The number of workers for the extractive summaries.
                language,
            )
            for location, splits in spool_splits
        ]
        # The summarisers use every core by themselves, and a small corpus does not repay starting workers.
        # A spool has one entry in `dates` for each row.
        use_one_worker = extracts or sum(len(spool.dates) for spool in spools) < 10_000
        written: list[writing.Shard] = []
        for job_shards, changed in run(finish, finish_jobs, 1 if use_one_worker else _LOCAL_WORKERS):
            written += job_shards
            tally.changed.update(changed)
        shards = {
            split: split_shards
            for split in SPLITS
            if (split_shards := [shard for shard in written if shard.split == split])
        }
        shards_by_name = {
            writing.shard_name(split, n): shard
            for split, split_shards in shards.items()
            for n, shard in enumerate(split_shards)
        }

        manifest = {
            "format_version": migrations.FORMAT_VERSIONS["corpus"],
            "kh_jax_version": __version__,
            "splits": {
                split: sum(shard.records for shard in split_shards) for split, split_shards in shards.items()
            },
            "fingerprint": writing.fingerprint(shards),
            "keyphrase_source": keyphrases,
            "filter": filter,
            "split_by": split_by,
            "allow_near_duplicates": allow_near_duplicates,
            "language": language,
            "columns": list(options.extra_columns),
            # A split drawn without a given size grows with the corpus, so evaluation uses only a sample.
            "sampled_splits": [SPLITS[split] for split, size in sizes.items() if size is None],
            "has_extracts": extracts,
            "has_queries": any(spool.has_queries for spool in spools),
            "rows": tally.rows,
            "merged": tally.merged,  # The rows that were merged into another row of the same article.
            "dropped": dict(sorted(tally.dropped.items())),
            "changed": dict(sorted(tally.changed.items())),  # Repairs and other changes to rows, by kind.
            "statistics": describe(
                list(_sample(spool_splits, _DESCRIBED_ARTICLES, range(len(SPLITS)))), language
            ),
            "shards": {
                split: {name: shard.records for name, shard in shards_by_name.items() if shard.split == split}
                for split in shards
            },
        }
        _move_shards(shards_by_name, storage.path(out) if storage.is_remote(work) else folder)
        writing.write_metadata(shards, folder)
        storage.write_json(folder / CORPUS_MANIFEST, manifest)
        checksums.write(
            folder,
            {file.name for file in folder.iterdir() if file.is_file()} - shards_by_name.keys(),
            {name: shard.sha256 for name, shard in shards_by_name.items()},
        )
    return Corpus.open(out)


def _extra_columns(weight: str | None, rejected: str | None, keep: Sequence[str]) -> dict[str, str]:
    keep = [keep] if isinstance(keep, str) else keep
    for name in {WEIGHT, REJECTED} & set(keep):
        raise UserError(f"--keep {name}: training gives that name a meaning. Use --{name}-column {name}.")
    named = {WEIGHT: weight, REJECTED: rejected}
    return {name: column for name, column in named.items() if column} | {name: name for name in keep}


def _plan_splits(
    sources: Locations, held_out: dict[int, tuple[Locations | None, int | None]], file_format: str | None
) -> tuple[dict[int, list[Source]], dict[int, int | None]]:
    """Returns the files of each split that has some, and the size of each split to draw from the training
    files.

    `held_out` has the user's files and size for each held-out split. A size of None means the default share.
    """

    def as_strings(locations: Locations | None) -> list[str]:
        return [
            str(item) for item in (locations if isinstance(locations, list | tuple) else [locations]) if item
        ]

    training = as_strings(sources)
    if not training:
        raise UserError("There is nothing to prepare. Name at least one file.")
    predefined = predefined_splits(training[0]) if len(training) == 1 else {}
    files = {TRAIN: find_sources([predefined["train"]] if "train" in predefined else training, file_format)}
    sizes: dict[int, int | None] = {}
    for split, (locations, size) in held_out.items():
        name = SPLITS[split]
        if size is not None and (size < 0 or locations):
            raise UserError(f"Give either --{name} FILE or a --{name}-size of 0 or more.")
        if size is not None:
            sizes[split] = size
        elif split_locations := as_strings(locations or predefined.get(name)):
            files[split] = find_sources(split_locations, file_format)
    if len(files) == 1:
        sizes = {VALIDATION: None, TEST: None} | sizes
    return files, sizes


def _is_pipe(source: Source) -> bool:
    return source.location == "-" or Path(source.location).is_fifo()


def _first_rows(source: Source, options: ReadOptions) -> list[Row]:
    """Returns the readable ones among the first 100 rows, or [] for a pipe, which cannot be read twice."""
    rows = () if _is_pipe(source) else itertools.islice(read_rows([source], options, Tally()), 100)
    return [row for row in rows if not row.fault]


def _is_click_log(rows: list[Row]) -> bool:
    return bool(rows) and {"queries", "clicks"} <= rows[0].cells.keys() and "keyphrases" not in rows[0].cells


def _language(rows: list[Row], requested: str | None) -> str:
    records = (to_record(row, Counter()) for row in rows)
    return infer_language([record.article for record in records if isinstance(record, Record)], requested)


@contextlib.contextmanager
def _work_folder(folder: Path, out: storage.PathLike, beam: Sequence[str] | None) -> Iterator[str]:
    """Yields a folder for intermediate files, and removes it afterwards.

    Beam's workers share no disk with this process, so for a remote corpus the folder is inside `out`.
    """
    is_remote = beam is not None and storage.is_remote(out)
    work = storage.path(out) / storage.partial_name("work") if is_remote else storage.path(folder / "work")
    if not is_remote:
        work.mkdir()
    try:
        yield str(work)
    finally:
        if work.exists():
            storage.remove_folder(work)


def _partition(sources: list[Source], count: int) -> list[list[Source]]:
    size = math.ceil(len(sources) / count)
    return [sources[start : start + size] for start in range(0, len(sources), size)]


def _merge_and_check(
    results: list[tuple[list[Spool], Tally]], jobs: list[StageJob], max_bad_share: float
) -> tuple[list[Spool], Tally]:
    """Merges the readers' results, and raises `UserError` if a split has too many unusable rows.

    Each split is checked separately, or a broken test file could go unnoticed beside a large training set.
    """
    tallies = {job.split: Tally() for job in jobs}
    for job, (_, tally) in zip(jobs, results, strict=True):
        tallies[job.split].add(tally)
    spools = [spool for job_spools, _ in results for spool in job_spools]
    total = Tally()
    for split, tally in tallies.items():
        total.add(tally)
        for row in tally.first_bad:
            logger.warning("Skipped %s: %s.", row.where, row.reason)
        if tally.bad > len(tally.first_bad):
            logger.warning("Skipped %d more bad rows.", tally.bad - len(tally.first_bad))
        reasons = "; ".join(f"{reason}: {count:,}" for reason, count in tally.dropped.most_common(5))
        hint = ""
        if "no headline" in tally.dropped:
            hint = (
                " Name the headlines with --headline-column, or for text files use --format titled. To "
                "pretrain on articles that have none, add --unlabelled."
            )
        elif "no query" in tally.dropped:
            hint = " Name the queries with --query-column."
        foreign = sum(
            count for reason, count in tally.dropped.items() if reason.startswith(IN_OTHER_LANGUAGE)
        )
        if foreign > max(_ALWAYS_ALLOWED_BAD_ROWS, max_bad_share * tally.rows) or 0 < foreign == tally.rows:
            raise UserError(
                f"{foreign:,} of the {tally.rows:,} {SPLITS[split]} rows are not in "
                f"{language_name(jobs[0].language)} ({reasons}). Give their --language, or `--language mul` "
                "to keep all languages, or raise --max-bad-share to drop them."
            )
        if not any(spool.split == split for spool in spools):
            raise UserError(
                f"The {SPLITS[split]} files have no usable row ({reasons or 'they are empty'}).{hint}"
            )
        if tally.bad > max(_ALWAYS_ALLOWED_BAD_ROWS, max_bad_share * tally.rows):
            raise UserError(
                f"{tally.bad:,} of the {tally.rows:,} {SPLITS[split]} rows are bad, more than "
                f"{max_bad_share:.0%} ({reasons}).{hint} Mend them, or raise --max-bad-share."
            )
    return spools, total


def _keyphrase_source(choice: str, spools: list[Spool], is_piped: bool) -> str:
    has_keyphrases = any(spool.has_keyphrases for spool in spools if spool.split == TRAIN)
    if choice == "auto" and is_piped and not has_keyphrases and any(spool.has_queries for spool in spools):
        raise UserError(
            "The piped rows have queries, so they may be a click log. Give --keyphrases clicks to mine them, "
            "or --keyphrases headline."
        )
    if choice == "column" and not has_keyphrases:
        raise UserError(
            "No training row has keyphrases. Name their column with --keyphrase-column, or derive them "
            "with --keyphrases headline."
        )
    if choice != "auto":
        return choice
    return "column" if has_keyphrases else "headline"


def _sample(spool_splits: list[Part], size: int, splits: Sequence[int]) -> Iterator[Record]:
    """Yields at most `size` evenly spaced records of these splits.

    `spool_splits` holds each spool's location, and the split of each of its rows.
    """
    masks = [
        (location, mask)
        for location, row_splits in spool_splits
        if (mask := np.isin(row_splits, splits)).any()
    ]
    total = sum(int(mask.sum()) for _, mask in masks)
    stride, seen = max(1, math.ceil(total / size)), 0
    for location, mask in masks:
        indices = seen + np.cumsum(mask) - 1
        seen += int(mask.sum())
        yield from read_spool(location, mask & (indices % stride == 0))


def _move_shards(shards: dict[str, writing.Shard], folder: storage.PathLike) -> None:
    """Moves each shard into `folder`, under the name that is its key in `shards`."""
    if storage.is_remote(folder):
        storage.begin_move(folder, shards, CORPUS_MANIFEST)
    for name, shard in shards.items():
        source = storage.path(shard.location)
        # A remote shard is copied, because epath renames only into a folder that exists, and an object store
        # has no empty folders.
        (source.copy if storage.is_remote(source) else source.replace)(storage.path(folder) / name)
