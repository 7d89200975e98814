"""`kh-jax schedule`: prints or plots a config's learning rate schedule."""

import argparse
import json
import logging

from kh_jax.cli.common_flags import add_config_arguments, read_config
from kh_jax.errors import UserError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--at",
        metavar="STEP,...",
        help="the steps at which to print the rate, counted from 0 (default: evenly spaced steps, and the "
        "end of the warm-up)",
    )
    parser.add_argument(
        "--steps", type=int, metavar="N", help="the total number of training steps; sets Training.steps"
    )
    parser.add_argument("--plot", metavar="PATH", help="plot the whole schedule to a .png, .svg or .pdf file")
    parser.add_argument("--json", action="store_true", help="print the rates as JSON")


def run(args: argparse.Namespace) -> None:
    from kh_jax.config.bindings import MODEL_SETTING
    from kh_jax.config.gin_files import read_statements, shipped_configs
    from kh_jax.config.resolve import resolve
    from kh_jax.reports import plots
    from kh_jax.training.schedules import learning_rate, needs_run_length, needs_width, warmup_steps

    requested = [part.strip() for part in args.at.split(",")] if args.at is not None else []
    if not all(map(str.isdecimal, requested)):
        raise UserError(f"--at takes whole numbers from 0 with commas between them, not {args.at!r}.")
    if args.plot:
        plots.check_path("--plot", args.plot)
    label = " ".join(args.configs)
    # A config needs a model, even though the schedule does not.
    if all(binding.name != MODEL_SETTING for binding in read_statements(args.configs, args.gin).bindings):
        args.configs.insert(0, "models/base")
    config = read_config(args, {"Training.steps": args.steps})
    if needs_width(config.schedule) and config.backbone and not config.width:
        if config.backbone.name:
            config = resolve(config)
        else:
            # The schedule depends on the hidden size. For schedules/NAME, take it from sizes/NAME if that
            # config exists.
            matching_sizes = {
                name.replace("schedules/", "sizes/").removesuffix(".gin")
                for name in args.configs
                if name.startswith("schedules/")
            }
            args.configs.insert(
                0, min(matching_sizes & set(shipped_configs()), default="sizes/transformer_base")
            )
            config = read_config(args, {"Training.steps": args.steps})
            log.info("No size was named, so the hidden size is the %d of %s.", config.width, args.configs[0])
    steps = config.training.steps
    if steps is None and needs_run_length(config.schedule):
        raise UserError("This schedule depends on the run's length. Give it with --steps.")

    warmup = warmup_steps(config.schedule, steps or 0)
    end = max(steps or 10 * warmup or 1000, *map(int, requested), 1)

    def evenly_spaced(parts: int) -> list[int]:
        return sorted({min(warmup, end), *(end * part // parts for part in range(parts + 1))})

    rates = {step: learning_rate(config, step) for step in list(map(int, requested)) or evenly_spaced(10)}
    print(
        json.dumps(rates)
        if args.json
        else "\n".join(f"{step:>10}  {rate:.6e}" for step, rate in rates.items())
    )
    if args.plot:
        curve = evenly_spaced(1000), [learning_rate(config, step) for step in evenly_spaced(1000)]
        plots.save(plots.plot({label.replace(" ", "\n"): curve}, "step", "learning rate"), args.plot)
