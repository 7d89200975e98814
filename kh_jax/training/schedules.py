"""Learning rates. The host computes each and passes it to the step, so the logged rate is the applied one."""

import math

import jax
import numpy as np

from kh_jax.config.sections import Config, Schedule
from kh_jax.errors import UserError
from kh_jax.models.custom_code import Reference

_NEED_WIDTH = {"rsqrt_hidden_size", "legacy"}
_NEED_LENGTH = {"linear_decay", "single_cycle_cos_decay"}


def warmup_steps(schedule: Schedule, steps: int) -> int:
    return int(schedule.warmup_share * steps) if schedule.warmup_steps is None else schedule.warmup_steps


def needs_width(schedule: Schedule) -> bool:
    return not _NEED_WIDTH.isdisjoint(schedule.factor_names)


def needs_length(schedule: Schedule) -> bool:
    """Whether the rates depend on how long the run is."""
    if schedule.function or schedule.warmup_steps is None:
        return not schedule.function
    names = schedule.factor_names
    return not _NEED_LENGTH.isdisjoint(names) if names else schedule.decay in ("linear", "cosine")


def learning_rate(config: Config, done: int) -> float:
    """The rate of the update that follows `done` earlier ones."""
    schedule, steps = config.schedule, config.training.steps or 0
    if schedule.function:
        return _own_rate(schedule.function, done)
    warmup = warmup_steps(schedule, steps)
    if schedule.factor_names:
        return math.prod(_factor(name, config, done, warmup, steps) for name in schedule.factor_names)
    if done < warmup:  # Unlike in Tensor2Tensor, no update gets a rate of zero.
        return schedule.learning_rate * (done + 1) / warmup
    share = min(1.0, (done - warmup) / max(1, steps - warmup))
    decays = {
        "linear": 1 - share,
        "cosine": _half_cosine(share),
        "rsqrt": math.sqrt(max(1, warmup) / (done + 1)),
        "constant": 1.0,
    }
    return schedule.learning_rate * decays[schedule.decay]


def _own_rate(function: Reference, done: int) -> float:
    """On the host: an Optax schedule would else wait on the accelerator for the step in flight."""
    if not done:
        function.require("Schedule.function", "step")
    with jax.default_device("cpu"), jax.transfer_guard("allow"):
        rate = function(done)
        if callable(rate):
            raise UserError(f"Schedule.function: {function!r} makes a schedule. Write {function!r}().")
        if np.shape(rate) or np.asarray(rate).dtype.kind not in "iufV" or not 0 <= float(rate) < math.inf:
            raise UserError(f"Schedule.function gave {rate!r} for step {done}, which is no learning rate.")
        return float(rate)


def _half_cosine(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2


def _factor(name: str, config: Config, step: int, warmup: int, steps: int) -> float:
    """As Tensor2Tensor defines it. Where that would divide by a warm-up of 0, the warm-up counts as 1."""
    schedule = config.schedule
    after, period, floor = max(0, step - warmup), schedule.decay_steps, max(1, warmup)
    if name in _NEED_WIDTH and not config.width:
        raise UserError(f"The factor {name} needs a model with one width. Leave it out of Schedule.factors.")
    if name == "single_cycle_cos_decay" and steps <= warmup:
        raise UserError(f"The factor {name} needs a run longer than its {warmup} steps of warm-up.")
    adam = 0.002 if "adam" in config.optimizer.name else 1.0
    factors = {
        "constant": lambda: schedule.learning_rate,
        "linear_warmup": lambda: min(1.0, step / warmup) if warmup else 1.0,
        "linear_decay": lambda: min(1.0, max(0.0, (steps - step) / period)),
        "rsqrt_decay": lambda: max(step, floor) ** -0.5,
        "rsqrt_normalized_decay": lambda: math.sqrt(floor / max(step, floor)),
        "rsqrt_hidden_size": lambda: config.width**-0.5,
        "cosdecay": lambda: _half_cosine(step / period) if after else 1.0,
        "single_cycle_cos_decay": lambda: _half_cosine(after / (steps - warmup)),
        "multi_cycle_cos_decay": lambda: _half_cosine(after / period),
        "exp_decay": lambda: (
            schedule.decay_rate ** (after // period if schedule.staircase else after / period)
        ),
        "legacy": lambda: (
            5000
            * config.width**-0.5
            * min((step + 1) * floor**-1.5, (step + 1) ** -0.5)
            * adam
            * schedule.learning_rate
        ),
    }
    return factors[name]()
