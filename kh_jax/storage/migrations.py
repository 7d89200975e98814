"""The versions of the stored formats, and all code that reads an older version.

Corpora, runs, exports and sweeps each have a JSON manifest with a `format_version`. To change a schema, add a
function to `_MIGRATIONS` that converts from the previous version. Adding it increments the version number.
Readers get the current schema from this module, so no other code deals with older ones. Reading never
rewrites a file.

Version 1 has an early and a late form, and the early one only lacks some keys.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from kh_jax import storage
from kh_jax.errors import UserError
from kh_jax.storage.file_names import RUN_CONFIG, RUN_MANIFEST

Json = dict[str, Any]

_RENAMED_IN_2 = {"Backbone.hidden": "Backbone.mlp_width", "Training.shapes": "Training.length_buckets"}
_DROPPED_IN_2 = "Mesh.scan_layers"


def _settings_from_1(settings: Json) -> Json:
    return {_RENAMED_IN_2.get(name, name): value for name, value in settings.items() if name != _DROPPED_IN_2}


def _training_data_from_1(data: Json) -> Json:
    return dict.fromkeys(("task_fingerprint", "task_revision", "init_from", "revision", "teacher")) | data


def _corpus_from_1(manifest: Json) -> Json:
    splitting = {"split_by": "hash", "allow_near_duplicates": True, "sampled_splits": []}
    return {"language": "en", "columns": []} | splitting | manifest


def _run_from_1(manifest: Json) -> Json:
    return manifest | {"data": _training_data_from_1(manifest["data"]), "teacher_config": None}


def _export_from_1(manifest: Json) -> Json:
    history = {"averaged": None} | manifest["history"]
    history["data"] = _training_data_from_1(history["data"])
    history["evaluations"] = list(map(evaluation, history["evaluations"]))
    return manifest | {"config": _settings_from_1(manifest["config"]), "history": history}


def _sweep_from_1(manifest: Json) -> Json:
    """Version 1 names each row (one run of the sweep) by a hash of its settings, under their old names.

    "digest_names" maps the new names to the old ones, so that a resumed sweep computes the same hashes.
    """
    return manifest | {"digest_names": {new: old for old, new in _RENAMED_IN_2.items()}}


def _sweep_from_2(manifest: Json) -> Json:
    """Version 2 has a flat list of rows, and no tuning.

    A system is a variant at one point of the grid. Version 2 stores only its name, which joins the two, so
    the name is split to recover them.
    """
    systems: dict[str, Json] = {}
    for row in manifest["rows"]:
        variant, *point = re.split(r", (?=\w+\.[\w.]+=)", row["system"])
        candidate: Json = {"values": {}, "trials": [], "rows": []}
        system = systems.setdefault(
            row["system"],
            {"name": row["system"], "variant": variant, "point": ", ".join(point), "candidates": [candidate]},
        )
        system["candidates"][0]["rows"].append({"name": row["name"], "run": row["run"], "fraction": 1.0})
    return {name: value for name, value in manifest.items() if name != "rows"} | {
        "baseline": systems[manifest["baseline"]]["variant"],
        "metric": "",
        "prefers_low": False,
        "systems": list(systems.values()),
    }


# For each format, the function at index n converts version n + 1 to version n + 2.
_MIGRATIONS: dict[str, list[Callable[[Json], Json]]] = {
    "corpus": [_corpus_from_1],
    "run": [_run_from_1],
    "export": [_export_from_1],
    "sweep": [_sweep_from_1, _sweep_from_2],
}
FORMAT_VERSIONS = {kind: len(steps) + 1 for kind, steps in _MIGRATIONS.items()}


def read_manifest(location: storage.PathLike, kind: str) -> Json:
    """Reads the manifest of a corpus, run, export or sweep, and converts it to the current schema.

    The result keeps the file's `format_version`.
    """
    file = storage.path(location)
    try:
        manifest = json.loads(file.read_bytes())
        version = int(manifest["format_version"])
        for migrate in _MIGRATIONS[kind][version - 1 :]:
            manifest = migrate(manifest)
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{file.parent} is not a kh_jax {kind}: it has no {file.name}.") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{file} is damaged ({error}). Restore it from a copy.") from None
    if version > FORMAT_VERSIONS[kind]:
        raise UserError(
            f"{file.parent} is a {kind} of format version {version}, and this kh_jax reads up to "
            f"version {FORMAT_VERSIONS[kind]}. Upgrade kh_jax."
        )
    return manifest


def gin_text(location: storage.PathLike, text: str) -> str:
    """Updates the settings' names in the text of a run's config.gin. Other gin files are left as they are."""
    file = storage.path(location)
    if file.name != RUN_CONFIG or RUN_MANIFEST not in storage.names_in(file.parent):
        return text
    if read_manifest(file.parent / RUN_MANIFEST, "run")["format_version"] == 1:
        for old, new in _RENAMED_IN_2.items():
            text = text.replace(f"\n{old} =", f"\n{new} =")
        text = re.sub(rf"(?m)^{re.escape(_DROPPED_IN_2)} =.*", "", text)
    return text


# The functions below convert files that have no version field. A run or sweep that was resumed may hold both
# old and new files.


def checkpoint_progress(stored: Json) -> Json:
    """Converts a checkpoint's progress record to the current schema.

    Early runs of version 1 stored "best_loss", since they chose the best checkpoint by validation loss alone.
    Late ones could choose by a decoded score, but decoded with a keyphrase from the reference headline. That
    scores far higher, so their scores are marked as stale. These older records lack "previous_step".
    """
    return {"best_value": stored.get("best_loss"), "stale_scores": "previous_step" not in stored} | stored


def evaluation(scores: Json) -> Json:
    """Converts a stored evaluation. An old one has its "samples" among the scores, and no other details."""
    details = {"samples": scores["samples"]} if scores.get("samples") else {}
    kept = {name: value for name, value in scores.items() if name != "samples"}
    return {"averaged": None, "trained_on": None, "details": details} | kept


def sweep_result(result: Json) -> Json:
    """Converts a sweep row's result.

    An old one has per-article values for only one score, which it names by its column heading.
    """
    if isinstance(result.get("per_article"), list):
        labels = {"ROUGE-1 recall": "rouge1.recall", "R@1": "recall@1"}
        name = labels.get(result["compared"]) or result["compared"].replace("ROUGE-1, K=", "rouge1@")
        lists = result.keys() & {"per_article", "untrained_per_article"}
        result = result | {"compared": name} | {key: {name: result[key]} for key in lists}
    return result | {"config": _settings_from_1(result["config"])} if "config" in result else result
