"""Converts Tensor2Tensor's hyperparameters to gin bindings, from `--hparams` or from a training folder."""

import ast
import logging
import re
from typing import Any

from kh_jax.backbones.tensor2tensor_folder import read_flags, read_hparams, require_supported_values
from kh_jax.config.sections import Config
from kh_jax.errors import UserError, did_you_mean

# Maps each hyperparameter to its gin settings, separated by spaces.
SETTINGS = {
    "learning_rate_schedule": "Schedule.factors",
    "learning_rate_constant": "Schedule.learning_rate",
    "learning_rate": "Schedule.learning_rate",
    "learning_rate_warmup_steps": "Schedule.warmup_steps",
    "learning_rate_decay_steps": "Schedule.decay_steps",
    "learning_rate_decay_rate": "Schedule.decay_rate",
    "learning_rate_decay_staircase": "Schedule.staircase",
    "train_steps": "Training.steps",
    "batch_size": "Training.batch_tokens",
    "label_smoothing": "Training.label_smoothing",
    "max_length": "Features.source_length",
    "max_input_seq_length": "Features.source_length",
    "max_target_seq_length": "Features.target_length",
    "optimizer": "Optimizer.name",
    "optimizer_adam_beta1": "Optimizer.beta1",
    "optimizer_adam_beta2": "Optimizer.beta2",
    "optimizer_adam_epsilon": "Optimizer.epsilon",
    "weight_decay": "Optimizer.l2",
    "clip_grad_norm": "Optimizer.clip_norm",
    "hidden_size": "Backbone.width",
    "filter_size": "Backbone.mlp_width",
    "num_heads": "Backbone.heads",
    "num_hidden_layers": "Backbone.encoder_layers Backbone.decoder_layers",
    "num_encoder_layers": "Backbone.encoder_layers",
    "num_decoder_layers": "Backbone.decoder_layers",
    "layer_prepostprocess_dropout": "Backbone.dropout",
    "attention_dropout": "Backbone.attention_dropout",
    "relu_dropout": "Backbone.activation_dropout",
    "norm_epsilon": "Backbone.norm_epsilon",
    "shared_embedding_and_softmax_weights": "Backbone.tied_output",
    "beam_size": "Decoding.beam",
    "alpha": "Decoding.length_penalty",
}
# In Tensor2Tensor, a 0 for one of these means that num_hidden_layers or max_length applies.
_UNSET_BY_ZERO = ("num_encoder_layers", "num_decoder_layers", "max_input_seq_length", "max_target_seq_length")
_OPTIMIZERS = {"adam": "adamw", "adafactor": "adafactor", "adagrad": "adagrad", "rmsprop": "rmsprop"}
# Training options that kh_jax does not support, each with the only value that it accepts.
_REQUIRED_VALUES = {
    "optimizer": "adam",
    "grad_noise_scale": 0,
    "weight_noise": 0,
    "symbol_dropout": 0,
    "scheduled_sampling_prob": 0,
    "use_fixed_batch_size": False,
    "learning_rate_minimum": None,
}

log = logging.getLogger(__name__)


def hparams_bindings(text: str, config: Config) -> list[str]:
    """Returns the gin bindings for an `--hparams` string. `config` is the config that they will override."""
    hparams = dict(map(_parse_item, filter(str.strip, text.split(","))))
    hparams = {name: value for name, value in hparams.items() if value != 0 or name not in _UNSET_BY_ZERO}
    if (
        isinstance(max_length := hparams.get("max_length"), int)
        and 0 < max_length < config.features.target_length
    ):
        hparams.setdefault("max_target_seq_length", max_length)
    factors = re.findall(r"\w+", str(hparams.get("learning_rate_schedule", config.schedule.factors)))
    # The factor "legacy" reads `learning_rate`, and other factors read `learning_rate_constant`.
    # Tensor2Tensor would silently ignore the rate that the schedule does not read.
    rate_name = "learning_rate_constant" if factors and "legacy" not in factors else "learning_rate"
    for name in hparams.keys() & {"learning_rate", "learning_rate_constant"} - {rate_name}:
        raise UserError(f"--hparams: this schedule does not read {name}. Set {rate_name}.")
    if ("legacy" in factors) != ("legacy" in config.schedule.factor_names) and rate_name not in hparams:
        raise UserError(
            f"--hparams: legacy and the other schedules have rates of their own. Set {rate_name} too."
        )
    # `SETTINGS` lists general names before specific ones, so the specific ones override them.
    return [
        f"{setting} = {_setting_value(name, hparams[name], config)!r}"
        for name, settings in SETTINGS.items()
        if name in hparams
        for setting in settings.split()
    ]


def folder_as_gin(name: str) -> str:
    """Returns gin text for the run that `t2t-trainer` made in the folder `name`. The model's sizes are left
    out, since the backbone reads them from the folder itself."""
    hparams, flags = read_hparams(name), read_flags(name)
    hparams["optimizer"] = str(hparams.get("optimizer", "adam")).lower()
    is_legacy = "legacy" in hparams.setdefault("learning_rate_schedule", "legacy")
    require_supported_values(
        name, hparams, _REQUIRED_VALUES | ({"learning_rate_decay_scheme": "noam"} if is_legacy else {})
    )
    hparams.pop("learning_rate_constant" if is_legacy else "learning_rate", None)
    # Tensor2Tensor's `batch_size` is per device. `Training.stands_for_devices` records the number of devices.
    devices = max(1, int(flags.get("worker_gpu", 1)))
    max_length = hparams.get("max_length") or hparams["batch_size"]
    hparams |= {
        "optimizer": "adamw",
        "batch_size": devices * hparams["batch_size"],
        "train_steps": int(flags.get("train_steps", 250_000)),
        "clip_grad_norm": hparams.get("clip_grad_norm") or None,
        "max_length": max_length,
        "max_target_seq_length": hparams.get("max_target_seq_length") or max_length,
    }
    bindings = {
        setting: hparams[key]
        for key, setting in SETTINGS.items()
        if key in hparams
        and not setting.startswith("Backbone.")
        and (hparams[key] or key not in _UNSET_BY_ZERO)
    }
    bindings |= {
        "Backbone.name": name,
        "Transformer.copy": False,
        "Training.stands_for_devices": devices,
        "Decoding.beam": 4,
        "Decoding.length_penalty": 0.6,
    }
    includes = 'include "models/base.gin"\ninclude "schedules/transformer_base.gin"\n'
    return includes + "".join(f"{setting} = {value!r}\n" for setting, value in bindings.items())


def _parse_item(item: str) -> tuple[str, Any]:
    name, equals, text = (part.strip() for part in item.partition("="))
    if not equals:
        raise UserError(f"--hparams: {item.strip()!r} is not NAME=VALUE.")
    if name not in SETTINGS:
        raise UserError(f"--hparams: {name} is not supported.{did_you_mean(name, SETTINGS)}")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return name, text


def _setting_value(name: str, value: Any, config: Config) -> Any:
    if name == "optimizer":
        if (optimizer := str(value).lower().replace("_", "")) not in _OPTIMIZERS:
            raise UserError(f"--hparams: the optimizer {value} is not one of {', '.join(_OPTIMIZERS)}.")
        return _OPTIMIZERS[optimizer]
    if name == "batch_size" and isinstance(value, int):
        devices = config.training.stands_for_devices
        log.info(
            "batch_size=%d on each of %d devices makes %d tokens a step.", value, devices, value * devices
        )
        return value * devices
    return (value or None) if name == "clip_grad_norm" else value
