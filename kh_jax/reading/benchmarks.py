"""Readers for the standard headline benchmarks: Harvard's line-aligned files, DUC-2004, and TFDS datasets.

Harvard's files are the preprocessed Gigaword and DUC data of Rush et al. (2015), with one text on each line.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from kh_jax import storage
from kh_jax.errors import UserError
from kh_jax.reading import ldc
from kh_jax.reading.columns import find_columns, make_row
from kh_jax.reading.record import SPLITS
from kh_jax.reading.rows import MAX_ARTICLE_CHARACTERS, ReadOptions, Row
from kh_jax.reading.streams import open_stream
from kh_jax.reading.tfds import import_tfds

TFDS_PREFIX = "tfds:"
# The file name of a document, such as "APW19981016.0240".
_DUC_DOCUMENT = re.compile(r"[A-Z]{3}\d{8}\.\d{4}")
# The file name of a reference headline, which ends in the file name of its document:
# "D30001.P.10.T.A.APW19981016.0240".
_DUC_REFERENCE = re.compile(rf"D\d+\.P\.10\.T\.[A-Z]\.({_DUC_DOCUMENT.pattern})")
# Matches "PHNOM PENH, Cambodia (AP) _ " at the start of an article.
_DATELINE = re.compile(r"^[A-Z][A-Z.' -]{2,40}(?:, [A-Za-z.' -]{2,30})?(?: \([A-Za-z]+\))? (?:_|--|—) ")


def _normalize_unk(text: str) -> str:
    """Replaces UNK, as in Harvard's test files and TFDS, with <unk>, as in Harvard's training files."""
    return re.sub(r"\bUNK\b", "<unk>", text)


def aligned_headline_files(location: str) -> list[str]:
    """Returns the files beside the article file `location` that hold its headlines, line for line.

    The list is empty unless `location` is named like the article files of Harvard's Gigaword and DUC data.
    """
    folder, name = os.path.split(location)
    if name.removesuffix(".gz") == "input.txt":
        names = [f"task1_ref{number}.txt" for number in range(4)]
    elif ".article." in name:
        names = [name.removesuffix(".gz").replace(".article.", ".title.")]
    else:
        return []
    files = []
    for path in (os.path.join(folder, name) for name in names):
        files += [file for file in (path, f"{path}.gz") if storage.path(file).exists()][:1]
    return files


def read_aligned(location: str, options: ReadOptions) -> Iterator[Row]:
    files = [location, *aligned_headline_files(location)]
    with contextlib.ExitStack() as stack:
        columns = [stack.enter_context(open_stream(file, options.encoding)).lines() for file in files]
        for number, lines in enumerate(itertools.zip_longest(*columns), 1):
            if None in lines:
                if not any(line and line.strip() for line in lines):
                    continue
                raise UserError(
                    f"{files[lines.index(None)]} ends at line {number - 1}, before the files it is aligned "
                    f"with ({', '.join(files)}). They must have the same number of lines."
                )
            article, headline, *references = map(_normalize_unk, lines)
            cells = {"article": article, "headline": headline, "references": references}
            yield Row(f"{location}, line {number}", cells, verbatim=True)


def is_duc(files: Sequence[str]) -> bool:
    return any(_DUC_REFERENCE.fullmatch(os.path.basename(file)) for file in files)


def read_duc(folder: str, files: Sequence[str], options: ReadOptions) -> Iterator[Row]:
    """Reads task 1 of DUC-2004. `files` lists `folder`, which holds both the documents and the references."""

    def read(file: str) -> str:
        with open_stream(file, options.encoding) as stream:
            return stream.text().read(2 * MAX_ARTICLE_CHARACTERS)

    documents: dict[str, str] = {}
    references: dict[str, dict[str, str]] = {}
    for file in files:
        name = os.path.basename(file)
        if _DUC_DOCUMENT.fullmatch(name):
            documents.setdefault(name, file)
        elif (match := _DUC_REFERENCE.fullmatch(name)) and "/peers/" not in file[len(folder) :]:
            references.setdefault(match[1], {})[name] = file
    if not documents:
        raise UserError(f"{folder} has DUC references but no documents. Name a folder that holds both.")
    for name, file in documents.items():
        if len(references.get(name, {})) != 4:
            yield Row(file, {"id": name}, "DUC document does not have four references")
            continue
        headline, *others = (read(reference) for _, reference in sorted(references[name].items()))
        article = _DATELINE.sub("", "\n\n".join(ldc.paragraphs(ldc.element("TEXT", read(file)))))
        article = re.sub(r"&(?:[A-Z]{2}|Cx\w\w);", "", article)  # Typesetting codes, such as "&QL;".
        yield Row(file, {"id": name, "article": article, "headline": headline, "references": others})


def _tfds_builder(location: str) -> tuple[Any, str]:
    """Returns the builder and the split ("" if none is named) for `tfds:NAME` or `tfds:NAME@SPLIT`.

    The dataset must already be in TFDS's data folder, because building one needs TensorFlow.
    """
    name, _, split = location.removeprefix(TFDS_PREFIX).partition("@")
    tfds = import_tfds()
    folder = str(storage.path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"))
    try:
        builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=folder)
    except (tfds.core.DatasetNotFoundError, ValueError):
        raise UserError(
            f"TFDS has no prepared dataset {name!r} in {folder} ($TFDS_DATA_DIR). "
            f"Build it first: tfds build {name} --file_format=array_record"
        ) from None
    return builder, split


def tfds_splits(location: str) -> dict[str, str]:
    """Returns the location of each of the dataset's splits, or {} if `location` already names a split."""
    builder, split = _tfds_builder(location)
    return {name: f"{location}@{name}" for name in SPLITS if name in builder.info.splits and not split}


def read_tfds(location: str, options: ReadOptions) -> Iterator[Row]:
    builder, split = _tfds_builder(location)
    if (split := split or "train") not in builder.info.splits:
        raise UserError(f"{location} has no split {split!r}. Choose from {', '.join(builder.info.splits)}.")
    # Only in Gigaword is the `summary` column a headline. Newsroom's headline is its `title`.
    is_gigaword = builder.name == "gigaword"
    chosen_columns = {"headline": "summary"} | options.columns if is_gigaword else options.columns
    columns = find_columns(list(builder.info.features), chosen_columns, location)
    if builder.info.file_format is not None and builder.info.file_format.value in ("array_record", "parquet"):
        examples = builder.as_data_source(split)
    else:  # TFDS loads TensorFlow to read TFRecord.
        examples = builder.as_dataset(split=split, shuffle_files=False).as_numpy_iterator()
    for number, example in enumerate(examples, 1):
        cells = {
            name: value.tolist() if hasattr(value, "tolist") else value for name, value in example.items()
        }
        if is_gigaword:
            cells = {name: _normalize_unk(value.decode(errors="replace")) for name, value in cells.items()}
        row = make_row(f"{location}, example {number}", cells, columns, options)
        row.verbatim = is_gigaword
        yield row
