"""kh-jax benchmark."""

import argparse
import json

from kh_jax.cli.configuring import add_config_arguments, add_teacher_argument, read_config, read_teacher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--data", metavar="CORPUS", help="time its real batches (default: full, random ones)")
    parser.add_argument("--batch", type=int, metavar="N", help="examples in a step, over all devices")
    parser.add_argument("--source", type=int, metavar="N", help="source tokens")
    parser.add_argument("--target", type=int, metavar="N", help="target tokens")
    parser.add_argument(
        "--seconds", type=float, default=10, metavar="S", help="time for this long (default: 10)"
    )
    add_teacher_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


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

    found = benchmark(config, args.seconds, args.data, read_teacher(args, config))
    heading = (
        "A step of {batch} examples, of up to {source} + {target} tokens, takes {step_seconds:.3f} s "
        "in {dtype} on {devices} x {device}, with {attention} attention."
    )
    pipeline = "{shapes} batch shapes. The input alone comes at {input_examples_per_second:,.0f} examples/s."
    lines = [heading.format(**found), describe(found), *([pipeline.format(**found)] if args.data else [])]
    if hosts.is_first():
        print(json.dumps(found) if args.json else "\n".join(lines))
