"""Finds the files that a path, folder or pattern names."""

import glob
import logging
import mimetypes
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kh_jax import storage
from kh_jax.errors import UserError, suggestion
from kh_jax.reading import benchmarks
from kh_jax.reading.formats import BY_SUFFIX, suffix_of
from kh_jax.storage.file_names import is_corpus

logger = logging.getLogger(__name__)

_IN_FOLDERS = {*BY_SUFFIX, "", ".txt", ".text", ".md", ".html", ".htm", ".xhtml", ".xml", ".tgz", ".tar"}
_TYPES = mimetypes.MimeTypes()


@dataclass(frozen=True)
class Source:
    """One file. Among several, `label` keeps apart the ids of rows that have none of their own, and
    `group` has the folders and patterns that they all came from."""

    location: str
    label: str = ""
    group: tuple[str, ...] = ()


def find_sources(locations: Sequence[str], file_format: str | None = None) -> list[Source]:
    """With a `file_format`, a folder's files are read whatever their suffix, pictures and the like aside."""
    files = [file for location in locations for file in _expand(os.fspath(location), file_format)]
    if len(files) == 1 and files[0] == os.fspath(locations[0]):
        return [Source(files[0])]
    shared = os.path.commonprefix(files).rfind("/") + 1  # noqa: RUF071 (commonpath spoils "gs://")
    group = tuple(location for location in map(os.fspath, locations) if location != "-")
    return [Source(file, file[shared:], group) for file in files]


def own_splits(location: str) -> dict[str, str]:
    """The location of each split of a source that comes already split."""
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
    neighbours = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
    raise UserError(f"{location} does not exist.{suggestion(path.name, neighbours[:1000])}")


def walk(folder: str) -> Iterator[str]:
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


def _may_be_text(file: str) -> bool:
    kind = _TYPES.guess_type(file)[0] or "text/"
    return kind.startswith("text/") and not file.endswith(("~", ".bak", ".orig", ".tmp"))


def _folder_files(location: str, file_format: str | None) -> list[str]:
    found = list(walk(location))
    names = storage.names_in(location)
    if "dataset_dict.json" in names:
        splits = ", ".join(sorted(name for name in names if "." not in name))
        raise UserError(f"{location}, from save_to_disk, has a folder for each split ({splits}). Name one.")
    if {"state.json", "dataset_info.json"} <= names:  # One split from save_to_disk.
        found = [file for file in found if re.search(r"/(?!cache-)[^/]*\.arrow$", file)]
    if benchmarks.is_duc(found):
        return [location]
    aligned = {other for file in found for other in benchmarks.aligned_headline_files(file)}
    found = [file for file in found if file not in aligned]
    files = [file for file in found if suffix_of(file) in _IN_FOLDERS or suffix_of(file)[1:].isdigit()]
    if file_format:
        files = list(filter((set(files) | set(filter(_may_be_text, found))).__contains__, found))
    files = [file for file in files if not re.search(r"/(readme|licen[cs]e)(\.\w+)?$", file, re.I)]
    if not files:
        fix = " If its files have another suffix, name their --format." if found and not file_format else ""
        raise UserError(f"The folder {location} holds no text, CSV, TSV, JSON, Parquet or xlsx files.{fix}")
    if others := sorted(set(found) - set(files)):
        logger.warning("%s: left out %d files of other kinds, such as %s.", location, len(others), others[0])
    return files
