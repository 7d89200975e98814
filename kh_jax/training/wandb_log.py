"""A run's metrics and samples in Weights & Biases, which is an optional extra."""

import importlib.util
import uuid
from collections.abc import Sequence
from typing import Any

from kh_jax import storage
from kh_jax.config.bindings import to_bindings
from kh_jax.config.sections import Config
from kh_jax.errors import UserError

_ID_FILE = "wandb_id.txt"


def require_wandb() -> None:
    if importlib.util.find_spec("wandb") is None:
        raise UserError("Logging to Weights & Biases needs an extra: pip install 'kh_jax[wandb]'.")


class WandbLog:
    """A resumed run goes on under its first id. wandb's own variables choose the entity, key and mode."""

    def __init__(self, run: storage.PathLike, config: Config) -> None:
        import wandb

        folder = storage.path(run)
        if not (folder / _ID_FILE).exists():
            storage.write_text(folder / _ID_FILE, uuid.uuid4().hex)
        settings = {
            name: value if isinstance(value, int | float | str | None) else repr(value)
            for name, value in to_bindings(config).items()
        }
        try:
            self._run = wandb.init(
                project=config.training.wandb_project,
                id=(folder / _ID_FILE).read_text(),
                name=folder.name,
                resume="allow",
                dir=str(storage.cache_folder("wandb") if storage.is_remote(run) else folder),
                config=settings,
                allow_val_change=True,
                # Its survey of the machine may ask a cloud's metadata server. The run logs its own figures.
                settings=wandb.Settings(console="off", x_disable_stats=True, x_disable_machine_info=True),
            )
        except (wandb.Error, ValueError) as error:
            raise UserError(
                f"Weights & Biases: {error} Set WANDB_API_KEY, or WANDB_MODE=offline to upload later."
            ) from None
        # Its own step may never go back, as ours does when a run resumes from an earlier checkpoint.
        self._run.define_metric("*", step_metric="step")

    def write(self, row: dict[str, Any], samples: Sequence[tuple[str, str]]) -> None:
        import wandb

        values = {name: value for name, value in row.items() if value is not None}
        if samples:
            values["samples"] = wandb.Table(["reference", "model"], list(map(list, samples)))
        self._run.log(values)

    def close(self) -> None:
        self._run.finish()
