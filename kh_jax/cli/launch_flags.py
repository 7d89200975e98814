"""The flags of `kh-jax launch`, with one subcommand for each system that can run a job."""

import argparse
import os
import re
from collections.abc import Callable

from kh_jax.launch import cloud


def add_arguments(parser: argparse.ArgumentParser) -> None:
    systems = parser.add_subparsers(required=True, metavar="SYSTEM")

    def add_system(name: str, summary: str) -> argparse.ArgumentParser:
        system_parser = systems.add_parser(
            name,
            help=summary,
            description=summary + ".",
            usage="%(prog)s [options] [--dry-run] -- COMMAND ...",
        )
        system_parser.add_argument(
            "--dry-run", action="store_true", help="print the commands that would be run, and run nothing"
        )
        system_parser.add_argument(
            "--no-preflight",
            action="store_true",
            help="skip the checks of the job's configs, data and paths that are made before launching",
        )
        if name != "tpu":
            system_parser.add_argument(
                "--parallel",
                type=_at_least(1),
                metavar="N",
                help="start N such jobs, and divide a sweep's runs among them",
            )
        _add_repeated(
            system_parser,
            "--env",
            "NAME[=VALUE]",
            "set an environment variable for the job, by default to its value on this machine; the "
            "value is treated as a secret",
            _parse_variable,
        )
        system_parser.add_argument(
            "job",
            nargs=argparse.REMAINDER,
            metavar="COMMAND",
            help="the kh-jax command to run, with its arguments",
        )
        system_parser.set_defaults(system=name, parallel=None, volume=[])
        return system_parser

    local_parser = add_system("local", "Run a command as one or more processes on this machine")
    local_parser.add_argument(
        "--processes",
        type=_at_least(1),
        default=1,
        metavar="N",
        help="the number of processes, which join into one JAX cluster (default: 1)",
    )
    local_parser.add_argument(
        "--restarts",
        type=_at_least(0),
        metavar="N",
        help="how many times to restart after a crash (default: 0, or 3 with --parallel)",
    )

    slurm = add_system("slurm", "Submit a Slurm batch job that saves and requeues itself at its time limit")
    slurm.add_argument(
        "--nodes", type=_at_least(1), default=1, metavar="N", help="the number of nodes (default: 1)"
    )
    slurm.add_argument(
        "--gpus-per-node",
        type=_at_least(1),
        metavar="N",
        help="the number of GPUs on each node; one Slurm task runs for each GPU",
    )
    _add_restarts(slurm)
    _add_repeated(slurm, "--sbatch", "OPTION", "an option to pass to sbatch, as in --sbatch=--time=4:00:00")

    tpu = add_system("tpu", "Run a command on Cloud TPU slices, and restart it after preemption")
    _add_cloud_arguments(tpu)
    tpu.add_argument("--zone", required=True, help="the Google Cloud zone, such as us-east5-b")
    tpu.add_argument("--project", help="the Google Cloud project (default: the one that gcloud is set to)")
    _add_repeated(
        tpu,
        "--gcloud",
        "OPTION",
        "an option to pass to gcloud's `queued-resources create`, as in --gcloud=--reserved",
    )
    tpu.add_argument(
        "--iap",
        action="store_true",
        help="connect through Identity-Aware Proxy, for hosts that have no public IP address",
    )
    tpu.add_argument("--keep", action="store_true", help="keep the TPU after the job ends, until --max-hours")
    tpu.add_argument(
        "--no-watchdog",
        action="store_true",
        help="do not install the watchdog that deletes the TPU when it is idle or reaches --max-hours; the "
        "job then has no time limit",
    )
    instead = tpu.add_mutually_exclusive_group()
    instead.add_argument(
        "--logs", action="store_true", help="print every host's output so far, instead of launching"
    )
    instead.add_argument(
        "--delete", action="store_true", help="delete the TPU, which ends its job, instead of launching"
    )

    gke = add_system("gke", "Run a command as a JobSet on Google Kubernetes Engine, with TPUs or GPUs")
    _add_cloud_arguments(gke)
    gke.add_argument("--image", required=True, help="the container image to run")
    gke.add_argument(
        "--build",
        action="store_true",
        help="first build the image from the kh_jax code on this machine, and push it",
    )
    gke.add_argument(
        "--service-account",
        metavar="NAME",
        help="the Kubernetes service account for the pods, which needs access to your bucket",
    )
    _add_repeated(
        gke,
        "--volume",
        "CLAIM:PATH",
        "mount the PersistentVolumeClaim CLAIM at PATH on every host",
        _parse_volume,
    )
    _add_repeated(gke, "--selector", "LABEL=VALUE", "run only on nodes that have this label", _parse_label)


def _add_cloud_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", required=True, help="the job's name")
    parser.add_argument(
        "--hardware",
        metavar="NAME",
        help="the hardware of one slice, such as v5e-16; on GKE also GPUs, such as h100-16",
    )
    parser.add_argument(
        "--slices", type=_at_least(1), default=1, metavar="N", help="the number of TPU slices (default: 1)"
    )
    parser.add_argument("--spot", action="store_true", help="use Spot VMs, which can be preempted")
    _add_restarts(parser)
    _add_repeated(parser, "--include", "PATH", "a file or folder of yours to send to the hosts")
    parser.add_argument(
        "--max-hours",
        type=_parse_hours,
        default=cloud.DEFAULT_HOURS,
        metavar="H",
        help="save a checkpoint and release the machines after this many hours (default: %(default)g)",
    )


def _add_restarts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--restarts",
        type=_at_least(0),
        default=3,
        metavar="N",
        help="how many times to restart after a crash (default: 3)",
    )


def _add_repeated(
    parser: argparse.ArgumentParser,
    flag: str,
    metavar: str,
    summary: str,
    kind: Callable[[str], object] = str,
) -> None:
    parser.add_argument(
        flag, action="append", type=kind, default=[], metavar=metavar, help=summary + "; may be repeated"
    )


def _at_least(minimum: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return number


def _parse_hours(text: str) -> float:
    if not 0 < float(text) < 1e5:
        raise argparse.ArgumentTypeError("must be above 0 and below 100000")
    return float(text)


def _parse_variable(text: str) -> tuple[str, str]:
    """Parses NAME or NAME=VALUE. The error messages avoid repeating the text, which may be a secret."""
    name, has_value, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise argparse.ArgumentTypeError(
            "give NAME or NAME=VALUE, with letters, digits and underscores in NAME"
        )
    if not has_value and name not in os.environ:
        shown = name if name.isupper() else "that name"
        raise argparse.ArgumentTypeError(f"{shown} is not set here. Export it, or give NAME=VALUE")
    return name, value if has_value else os.environ[name]


def _parse_label(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([\w./-]+)=([\w.-]*)", text, re.ASCII)):
        raise argparse.ArgumentTypeError(f"{text!r} is not LABEL=VALUE")
    return match[1], match[2]


def _parse_volume(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([a-z0-9][a-z0-9.-]*):(/[^:]+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not CLAIM:/PATH")
    return match[1], os.path.normpath(match[2])
