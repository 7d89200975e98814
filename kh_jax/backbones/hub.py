"""Finds a pretrained model's files, in a folder or on the Hugging Face Hub.

Throughout, `name` is the model's folder or its id on the Hub.
"""

import errno
import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from kh_jax import storage
from kh_jax.errors import TransientError, UserError
from kh_jax.storage import checksums


def find_file(name: str, file: str) -> Path | None:
    """Returns the local path of one of a model's files, or None if the model has no such file.

    A Hub model's file is downloaded if necessary. A cached file is used without contacting the Hub.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder / file if (folder / file).is_file() else None
    if name.startswith((".", "/", "~")):
        raise UserError(f"The model folder {name} does not exist.")

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        cached = hub.try_to_load_from_cache(name, file)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        if hub.constants.HF_HUB_OFFLINE and is_available_offline(name):
            # Offline, a file that was not downloaded cannot be told from one that the model lacks.
            return None
        # A mirror's response for a missing file looks like a failure, so the model's file listing decides
        # whether the file exists.
        listing = storage.cache_folder("hub") / f"{hashlib.sha256(name.encode()).hexdigest()[:24]}.json"
        if not listing.exists():
            storage.write_json(listing, [entry.rfilename for entry in hub.model_info(name).siblings or ()])
        return Path(hub.hf_hub_download(name, file)) if file in json.loads(listing.read_bytes()) else None
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        reason = " ".join(str(error).split()) or type(error).__name__
        if any(isinstance(each, hub.errors.GatedRepoError) for each in (error, error.__cause__)):
            raise UserError(
                f"The model {name!r} is gated. Ask for access on its page on the Hugging Face Hub, and set "
                f"HF_TOKEN, which a launched job gets from --env HF_TOKEN. The Hub said: {reason}"
            ) from None
        raise (UserError if _is_permanent_error(error) else TransientError)(
            f"Could not get {file} of the model {name!r} from the Hugging Face Hub ({reason}). Check the "
            "name, the network and the cache's disk, or download the model elsewhere and pass its folder: "
            "--gin 'Backbone.name=\"FOLDER\"'."
        ) from None


def _is_permanent_error(error: BaseException | None) -> bool:
    """Whether a retry cannot help: the name is bad, access is denied, offline mode is on, or the cache's disk
    is full or read-only."""
    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", None)
    return (
        status in (400, 401, 403, 404)
        or getattr(error, "errno", None) in (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT)
        or isinstance(error, hub.errors.HFValidationError | hub.errors.OfflineModeIsEnabled)
        or _is_permanent_error(error.__cause__)
    )


def is_available_offline(name: str) -> bool:
    """Whether the model's config can be read without the network."""
    if (Path(name).expanduser() / "config.json").is_file():
        return True
    try:
        return isinstance(hub.try_to_load_from_cache(name, "config.json"), str)
    except hub.errors.HFValidationError:
        return False


def read_json(name: str, file: str) -> dict[str, Any] | None:
    path = find_file(name, file)
    try:
        return json.loads(path.read_bytes()) if path else None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


def revision(name: str) -> str | None:
    """Returns the commit hash of the Hub model in use, or None for a local folder."""
    file = None if Path(name).expanduser().is_dir() else find_file(name, "config.json")
    return file.parent.name if file else None


def copy_model(name: str, target: storage.PathLike) -> None:
    """Copies a model from the Hub, or from a local or remote folder, to `target`.

    `config.json` is copied last, so its presence shows that the copy is complete.
    """
    sources = {}
    for file in ("model.safetensors", "tokenizer.json", "config.json"):
        source = storage.path(name) / file if storage.is_remote(name) else find_file(name, file)
        if source is None:
            raise UserError(f"{name} has no {file}.")
        sources[file] = source
    checksums.verify(name)
    storage.path(target).mkdir(parents=True, exist_ok=True)
    checksums.write(target, (), {file: checksums.digest(source) for file, source in sources.items()})
    for file, source in sources.items():
        storage.copy_file(source, storage.path(target) / file)
