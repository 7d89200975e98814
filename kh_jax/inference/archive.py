"""Headlines for a whole archive. Each finished part is kept, so that the work can go on after a kill."""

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

_COMMAND = "command.json"

log = logging.getLogger(__name__)


def model_digest(saved: SavedModel) -> str:
    digest = hashlib.sha256(json.dumps(to_json(saved.config)).encode())
    for _, weight in sorted(saved.weights.items()):
        digest.update(weight.ravel()[:: weight.size // 4096 + 1].tobytes())
    return digest.hexdigest()


def resumable(
    work: Callable[[Sequence[Record]], Iterable[Outcome]],
    records: Iterable[Record],
    parts: storage.PathLike,
    command: dict[str, Any],
) -> Iterator[Outcome]:
    """`work` on one part after another, unless an earlier try has left that part in the folder `parts`.
    `command` holds all that decides an outcome besides its record. The parts are those of an unbroken run, so
    its batches are too. The caller holds the output's lock."""
    folder, records = storage.path(parts), iter(records)
    hosts.on_first(functools.partial(_claim, folder, json.loads(json.dumps(command))))
    for number in itertools.count():
        if not (part := list(itertools.islice(records, chunk_size()))):
            return
        asked = [(r.article, r.headline, r.references, r.keyphrases, r.extracts) for r in part]
        file, key = folder / f"{number:06}", ascii(asked).encode()
        if kept := hosts.on_first(functools.partial(_read, file, key)):
            yield from map(Outcome.from_json, kept)
            continue
        outcomes = list(work(part))
        hosts.on_first(functools.partial(_write, file, key, outcomes))
        yield from outcomes


def _claim(folder: Any, command: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        before = json.loads((folder / _COMMAND).read_bytes())
    except (FileNotFoundError, ValueError):
        for file in list(folder.glob("[0-9]*")):  # Nothing says whose they are.
            file.unlink()
        storage.write_json(folder / _COMMAND, command)
        return
    if changed := [name for name in command if before.get(name) != command[name]]:
        raise UserError(
            f"{folder} holds unfinished work with another {' and '.join(changed)}. Give the command that "
            "began it, choose another --out, or remove that folder."
        )
    log.info("Going on from the parts in %s.", folder)


def _write(file: Any, key: bytes, outcomes: list[Outcome]) -> None:
    content = json.dumps([outcome.to_json() for outcome in outcomes]).encode()
    storage.write_bytes(file, checksums.sealed(content, key))


def _read(file: Any, key: bytes) -> Any:
    """Nothing, if the part is missing, damaged, or of other articles."""
    content = checksums.unsealed(file.read_bytes() if file.exists() else b"", key)
    return content and json.loads(content)
