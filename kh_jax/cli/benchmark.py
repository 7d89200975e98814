"""`kh-jax benchmark`: measures training throughput on this machine's devices."""

import argparse
import json

from kh_jax.cli.common_flags import add_config_arguments, add_teacher_argument, read_config, read_teacher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--data",
        metavar="CORPUS",
        help="time real batches from this corpus (default: random batches with no padding)",
    )
    parser.add_argument(
        "--batch", type=int, metavar="N", help="the number of examples in a step, over all devices"
    )
    parser.add_argument(
        "--source", type=int, metavar="N", help="the source length in tokens; sets Features.source_length"
    )
    parser.add_argument(
        "--target", type=int, metavar="N", help="the target length in tokens; sets Features.target_length"
    )
    parser.add_argument(
        "--seconds", type=float, default=10, metavar="S", help="how many seconds to measure for (default: 10)"
    )
    add_teacher_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> None:
    flags = {
        "Training.batch_size": args.batch,
        "Features.source_length": args.source,
        "Features.target_length": args.target,
    }
    if args.batch is not None:
        args.gin.append("Training.batch_tokens = None")
    config = read_config(args, flags)

    from kh_jax.devices import hosts
    from kh_jax.training.benchmark import benchmark
    from kh_jax.training.throughput import describe

    result = benchmark(config, args.seconds, args.data, read_teacher(args, config))
    heading = (
        "A step of {batch} examples, of up to {source} + {target} tokens, takes {step_seconds:.3f} s "
        "in {dtype} on {devices} x {device}, with {attention} attention."
    )
    lines = [heading.format(**result), describe(result)]
    if args.data:
        lines.append(
            f"{result['shapes']} batch shapes. "
            f"The input pipeline alone yields {result['input_examples_per_second']:,.0f} examples/s."
        )
    if hosts.is_first():
        print(json.dumps(result) if args.json else "\n".join(lines))
