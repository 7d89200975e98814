"""Resumable generation for a large file of articles.

The records are processed in parts, and each finished part is saved. If the process is killed, the same
command continues after the last saved part.
"""

import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from kh_jax import storage
from kh_jax.config.bindings import to_json
from kh_jax.devices import hosts
from kh_jax.errors import UserError
from kh_jax.inference.pipeline import Outcome, chunk_size
from kh_jax.inference.saved_model import SavedModel
from kh_jax.reading.record import Record
from kh_jax.storage import checksums

_COMMAND_FILE = "command.json"

log = logging.getLogger(__name__)


def model_digest(saved: SavedModel) -> str:
    """Returns a hash of the model's config, and of up to 4,096 evenly spaced values of each weight."""
    digest = hashlib.sha256(json.dumps(to_json(saved.config)).encode())
    for _, weight in sorted(saved.weights.items()):
        digest.update(weight.ravel()[:: weight.size // 4096 + 1].tobytes())
    return digest.hexdigest()


def resumable(
    process: Callable[[Sequence[Record]], Iterable[Outcome]],
    records: Iterable[Record],
    parts_folder: storage.PathLike,
    command: dict[str, Any],
) -> Iterator[Outcome]:
    """Yields the outcomes of `process` on each part of the records, reusing those saved in `parts_folder`.

    `command` must hold everything that can affect an outcome, apart from the record itself. Parts have the
    same boundaries as in an uninterrupted run, so the batches are the same too. The caller must hold the
    output's lock.
    """
    folder, records = storage.path(parts_folder), iter(records)
    # Only the first host touches the files, and `on_first` gives its result to all hosts.
    hosts.on_first(functools.partial(_check_or_record_command, folder, json.loads(json.dumps(command))))
    for index, part in enumerate(iter(lambda: list(itertools.islice(records, chunk_size())), [])):
        inputs = [(r.article, r.headline, r.references, r.keyphrases, r.extracts) for r in part]
        file, input_bytes = folder / f"{index:06}", ascii(inputs).encode()
        if stored := hosts.on_first(functools.partial(_read_part, file, input_bytes)):
            yield from map(Outcome.from_json, stored)
        else:
            outcomes = list(process(part))
            hosts.on_first(functools.partial(_write_part, file, input_bytes, outcomes))
            yield from outcomes


def _check_or_record_command(folder: Any, command: dict[str, Any]) -> None:
    """Records the command in a new folder, or checks that it matches the one recorded there."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        previous = json.loads((folder / _COMMAND_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        # Without a readable command file, we cannot tell which command wrote the parts that are here.
        for file in list(folder.glob("[0-9]*")):
            file.unlink()
        storage.write_json(folder / _COMMAND_FILE, command)
        return
    if changed := [name for name in command if previous.get(name) != command[name]]:
        raise UserError(
            f"{folder} holds unfinished work with another {' and '.join(changed)}. Give the command that "
            "began it, choose another --out, or remove that folder."
        )
    log.info("Resuming from the finished parts in %s.", folder)


def _write_part(file: Any, input_bytes: bytes, outcomes: list[Outcome]) -> None:
    content = json.dumps([outcome.to_json() for outcome in outcomes]).encode()
    storage.write_bytes(file, checksums.with_checksum(content, input_bytes))


def _read_part(file: Any, input_bytes: bytes) -> Any:
    """Returns the part's JSON, or a false value if it is missing, damaged or for other articles."""
    content = checksums.verified_content(file.read_bytes() if file.exists() else b"", input_bytes)
    return content and json.loads(content)
