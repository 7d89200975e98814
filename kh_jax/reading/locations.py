"""Finds the files that a path, folder or pattern names."""

import glob
import logging
import mimetypes
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kh_jax import storage
from kh_jax.errors import UserError, did_you_mean
from kh_jax.reading import benchmarks
from kh_jax.reading.formats import BY_SUFFIX, suffix_of
from kh_jax.storage.file_names import is_corpus

logger = logging.getLogger(__name__)

_READABLE_SUFFIXES = {
    *BY_SUFFIX,
    "",
    ".txt",
    ".text",
    ".md",
    ".html",
    ".htm",
    ".xhtml",
    ".xml",
    ".tgz",
    ".tar",
}
_MIME_TYPES = mimetypes.MimeTypes()


@dataclass(frozen=True)
class Source:
    """One file to read.

    Attributes:
        location: its path or URL, "-" for standard input, or `tfds:NAME`.
        label: its path relative to the other files, which makes the ids that we give its rows unique. It is
            "" for a single file that the user named directly.
        group: all the paths, folders and patterns that the user gave for this input. If this file lacks a
            column that the user named, the other files are searched for it before that is an error.
    """

    location: str
    label: str = ""
    group: tuple[str, ...] = ()


def find_sources(locations: Sequence[str], file_format: str | None = None) -> list[Source]:
    """Expands paths, folders and glob patterns into files.

    A folder expands to its files with a known suffix and, with a `file_format`, also to any other file that
    may hold text.
    """
    files = [file for location in locations for file in _expand(os.fspath(location), file_format)]
    if len(files) == 1 and files[0] == os.fspath(locations[0]):
        return [Source(files[0])]
    prefix_length = os.path.commonprefix(files).rfind("/") + 1  # noqa: RUF071 (commonpath spoils "gs://")
    group = tuple(location for location in map(os.fspath, locations) if location != "-")
    return [Source(file, file[prefix_length:], group) for file in files]


def predefined_splits(location: str) -> dict[str, str]:
    """Returns the location of each split of an already split source (a TFDS dataset), or else {}."""
    return benchmarks.tfds_splits(location) if location.startswith(benchmarks.TFDS_PREFIX) else {}


def _expand(location: str, file_format: str | None) -> list[str]:
    if location == "-" or location.startswith(benchmarks.TFDS_PREFIX):
        return [location]
    if is_corpus(location):
        raise UserError(f"{location} is a corpus. Pipe a split in: kh-jax show {location} --split test | ...")
    path = storage.path(location)
    if path.is_dir():
        return _folder_files(location, file_format)
    if path.exists():
        return [location]
    if glob.has_magic(location):
        if storage.is_remote(location):
            folder = re.split(r"[*?\[]", location)[0].rpartition("/")[0]
            matches = [str(match) for match in storage.path(folder).glob(location[len(folder) + 1 :])]
        else:
            matches = glob.glob(os.path.expanduser(location), recursive=True)
        if files := sorted(match for match in matches if not storage.path(match).is_dir()):
            return files
        raise UserError(f"No file matches {location}. Check the pattern.")
    siblings = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
    raise UserError(f"{location} does not exist.{did_you_mean(path.name, siblings[:1000])}")


def walk(folder: str) -> Iterator[str]:
    """Yields the files under `folder` in sorted order, skipping hidden files and links to folders."""
    names = storage.names_in(folder)
    # A browser saves a page's pictures and frames in a folder beside it.
    assets = {f"{name.rpartition('.')[0]}_files" for name in names if name.endswith((".html", ".htm"))}
    for name in sorted(names - assets):
        entry = f"{folder.rstrip('/')}/{name}"
        if name.startswith((".", "~$", "__MACOSX")):  # What editors and archivers leave behind.
            continue
        if not storage.path(entry).is_dir():
            yield entry
        elif not os.path.islink(entry):
            yield from walk(entry)


def _has_readable_suffix(file: str) -> bool:
    # A number as the suffix marks one file of a series, such as "news.001".
    return suffix_of(file) in _READABLE_SUFFIXES or suffix_of(file)[1:].isdigit()


def _may_be_text(file: str) -> bool:
    kind = _MIME_TYPES.guess_type(file)[0] or "text/"
    return kind.startswith("text/") and not file.endswith(("~", ".bak", ".orig", ".tmp"))


def _folder_files(location: str, file_format: str | None) -> list[str]:
    all_files = list(walk(location))
    names = storage.names_in(location)
    if "dataset_dict.json" in names:
        splits = ", ".join(sorted(name for name in names if "." not in name))
        raise UserError(f"{location}, from save_to_disk, has a folder for each split ({splits}). Name one.")
    if {"state.json", "dataset_info.json"} <= names:  # One split from Hugging Face's `save_to_disk`.
        all_files = [file for file in all_files if re.search(r"/(?!cache-)[^/]*\.arrow$", file)]
    # The DUC-2004 summarisation benchmark is read as one source, from its whole folder.
    if benchmarks.is_duc(all_files):
        return [location]
    # Gigaword keeps headlines in separate files, which are read together with their article file.
    aligned = {other for file in all_files for other in benchmarks.aligned_headline_files(file)}
    all_files = [file for file in all_files if file not in aligned]
    files = [file for file in all_files if _has_readable_suffix(file) or (file_format and _may_be_text(file))]
    files = [file for file in files if not re.search(r"/(readme|licen[cs]e)(\.\w+)?$", file, re.I)]
    if not files:
        fix = (
            " If its files have another suffix, name their --format." if all_files and not file_format else ""
        )
        raise UserError(f"The folder {location} holds no text, CSV, TSV, JSON, Parquet or xlsx files.{fix}")
    if skipped := sorted(set(all_files) - set(files)):
        logger.warning(
            "%s: left out %d files of other kinds, such as %s.", location, len(skipped), skipped[0]
        )
    return files
