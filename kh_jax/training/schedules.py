"""Learning rate schedules. The host computes each step's rate and passes it to the train step, so the logged
rate is always the one that was applied."""

import math

import jax
import numpy as np

from kh_jax.config.sections import Config, Schedule
from kh_jax.errors import UserError
from kh_jax.models.custom_code import Reference

_FACTORS_USING_WIDTH = {"rsqrt_hidden_size", "legacy"}
_FACTORS_USING_RUN_LENGTH = {"linear_decay", "single_cycle_cos_decay"}


def warmup_steps(schedule: Schedule, steps: int) -> int:
    return int(schedule.warmup_share * steps) if schedule.warmup_steps is None else schedule.warmup_steps


def needs_width(schedule: Schedule) -> bool:
    """Whether the rates depend on the model's width."""
    return not _FACTORS_USING_WIDTH.isdisjoint(schedule.factor_names)


def needs_run_length(schedule: Schedule) -> bool:
    """Whether the rates depend on how long the run is."""
    if schedule.function:
        return False
    if schedule.warmup_steps is None:
        return True
    names = schedule.factor_names
    return (
        not _FACTORS_USING_RUN_LENGTH.isdisjoint(names) if names else schedule.decay in ("linear", "cosine")
    )


def learning_rate(config: Config, step: int) -> float:
    """Returns the learning rate at `step`, which counts the earlier updates and so starts at 0."""
    schedule, steps = config.schedule, config.training.steps or 0
    if schedule.function:
        return _custom_rate(schedule.function, step)
    warmup = warmup_steps(schedule, steps)
    if schedule.factor_names:
        return math.prod(_factor(name, config, step, warmup, steps) for name in schedule.factor_names)
    if step < warmup:  # Unlike in Tensor2Tensor, no update gets a rate of zero.
        return schedule.learning_rate * (step + 1) / warmup
    progress = min(1.0, (step - warmup) / max(1, steps - warmup))
    decays = {
        "linear": 1 - progress,
        "cosine": _half_cosine(progress),
        "rsqrt": math.sqrt(max(1, warmup) / (step + 1)),
        "constant": 1.0,
    }
    return schedule.learning_rate * decays[schedule.decay]


def _custom_rate(function: Reference, step: int) -> float:
    """Calls the user's `Schedule.function`, and checks its result. It runs on the CPU, because on the
    accelerator an Optax schedule would wait for the train step in flight."""
    if step == 0:
        function.require("Schedule.function", "step")
    with jax.default_device("cpu"), jax.transfer_guard("allow"):
        rate = function(step)
        if callable(rate):
            raise UserError(f"Schedule.function: {function!r} makes a schedule. Write {function!r}().")
        # The kinds are integers, floats and "V", which is what NumPy calls bfloat16.
        if np.shape(rate) or np.asarray(rate).dtype.kind not in "iufV" or not 0 <= float(rate) < math.inf:
            raise UserError(f"Schedule.function gave {rate!r} for step {step}, which is no learning rate.")
        return float(rate)


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _factor(name: str, config: Config, step: int, warmup: int, steps: int) -> float:
    """Returns one factor of a schedule string, as Tensor2Tensor defines it. Where that would divide by a
    warm-up of 0 steps, the warm-up counts as 1 step."""
    schedule = config.schedule
    since_warmup, period, nonzero_warmup = max(0, step - warmup), schedule.decay_steps, max(1, warmup)
    if name in _FACTORS_USING_WIDTH and not config.width:
        raise UserError(
            f"The factor {name} needs the model's width (d_model), which this model does not define. "
            "Leave it out of Schedule.factors."
        )
    if name == "single_cycle_cos_decay" and steps <= warmup:
        raise UserError(f"The factor {name} needs a run longer than its {warmup} steps of warm-up.")
    adam_correction = 0.002 if "adam" in config.optimizer.name else 1.0
    factors = {
        "constant": lambda: schedule.learning_rate,
        "linear_warmup": lambda: min(1.0, step / warmup) if warmup else 1.0,
        "linear_decay": lambda: min(1.0, max(0.0, (steps - step) / period)),
        "rsqrt_decay": lambda: max(step, nonzero_warmup) ** -0.5,
        "rsqrt_normalized_decay": lambda: math.sqrt(nonzero_warmup / max(step, nonzero_warmup)),
        "rsqrt_hidden_size": lambda: config.width**-0.5,
        "cosdecay": lambda: _half_cosine(step / period) if since_warmup else 1.0,
        "single_cycle_cos_decay": lambda: _half_cosine(since_warmup / (steps - warmup)),
        "multi_cycle_cos_decay": lambda: _half_cosine(since_warmup / period),
        "exp_decay": lambda: (
            schedule.decay_rate ** (since_warmup // period if schedule.staircase else since_warmup / period)
        ),
        "legacy": lambda: (
            5000
            * config.width**-0.5
            * min((step + 1) * nonzero_warmup**-1.5, (step + 1) ** -0.5)
            * adam_correction
            * schedule.learning_rate
        ),
    }
    return factors[name]()
