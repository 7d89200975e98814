"""kh-jax launch local|slurm|tpu|gke [options] [--dry-run] -- COMMAND ..."""

import argparse
import importlib
import os
import re
from collections.abc import Callable

from kh_jax.cli.main import COMMANDS
from kh_jax.devices.machines import machines
from kh_jax.errors import UserError, suggestion
from kh_jax.launch import cloud, local, shell, tpu_host
from kh_jax.launch.gke import GkeLauncher
from kh_jax.launch.queued_resource import QueuedResource, require_gcloud
from kh_jax.launch.slurm import SlurmJob
from kh_jax.launch.tpu import TpuLauncher

_Run = Callable[[argparse.Namespace], int]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    systems = parser.add_subparsers(required=True, metavar="SYSTEM")

    def system(name: str, summary: str, start: _Run) -> argparse.ArgumentParser:
        usage = "%(prog)s [options] [--dry-run] -- COMMAND ..."
        chosen = systems.add_parser(name, help=summary, description=summary + ".", usage=usage)
        chosen.add_argument("--dry-run", action="store_true", help="print what would be run, and run nothing")
        chosen.add_argument("job", nargs=argparse.REMAINDER, metavar="COMMAND", help="any kh-jax command")
        chosen.set_defaults(start=start)
        return chosen

    here = system("local", "Several processes on this machine", _local)
    here.add_argument("--processes", type=_at_least(1), default=1, metavar="N", help="default: 1")

    slurm = system("slurm", "A Slurm batch job that requeues itself", _slurm)
    slurm.add_argument("--nodes", type=_at_least(1), default=1, metavar="N", help="default: 1")
    slurm.add_argument("--gpus-per-node", type=_at_least(1), metavar="N", help="each GPU gets a task")
    _add_restarts(slurm, "a crash")
    _add_repeated(slurm, "--sbatch", "OPTION", "an option for sbatch, as in --sbatch=--time=4:00:00")

    tpu = system("tpu", "Cloud TPU slices, restarted after preemption", _tpu)
    _add_cloud_arguments(tpu, "a crash")
    tpu.add_argument("--zone", required=True, help="such as us-east5-b")
    tpu.add_argument("--project", help="default: gcloud's")
    _add_repeated(tpu, "--gcloud", "OPTION", "an option for `queued-resources create`: --gcloud=--reserved")
    tpu.add_argument("--keep", action="store_true", help="do not delete the TPU when the job ends")
    instead = tpu.add_mutually_exclusive_group()
    instead.add_argument("--logs", action="store_true", help="only print every host's output so far")
    instead.add_argument("--delete", action="store_true", help="only delete the TPU, ending its job")

    gke = system("gke", "A JobSet on GKE, with TPUs or GPUs", _gke)
    _add_cloud_arguments(gke, "a crash or a preemption")
    gke.add_argument("--image", required=True, help="the container image")
    gke.add_argument(
        "--build", action="store_true", help="first build the image from this kh_jax, and push it"
    )
    gke.add_argument(
        "--service-account", metavar="NAME", help="a Kubernetes account that may use your bucket"
    )


def run(args: argparse.Namespace) -> int:
    args.job = args.job[1:] if args.job[:1] == ["--"] else args.job
    return args.start(args)


def _local(args: argparse.Namespace) -> int:
    _parse_job(args.job, has_stdin=args.processes == 1)
    if args.dry_run:
        print(local.describe(args.job, args.processes))
        return 0
    return local.launch(args.job, args.processes)


def _slurm(args: argparse.Namespace) -> int:
    _parse_job(args.job)
    job = SlurmJob(args.job, args.nodes, args.gpus_per_node, args.restarts, _options(args.sbatch, "--sbatch"))
    print(job.describe() if args.dry_run else job.launch())
    return 0


def _tpu(args: argparse.Namespace) -> int:
    resource = QueuedResource(args.name, args.zone, args.project)
    if args.logs or args.delete:
        # A COMMAND is allowed, so that the flag can be added to the line that launched the job.
        command = resource.ssh(tpu_host.ALL_OUTPUT) if args.logs else resource.delete()
        if args.dry_run:
            print(f"{shell.HEADER}{command}")
            return 0
        require_gcloud()
        return command.run().returncode
    job = _cloud_job(args, ships_files=True)
    launcher = TpuLauncher(job, resource, gcloud=_options(args.gcloud, "--gcloud"), keep=args.keep)
    if args.dry_run:
        print(launcher.describe())
        return 0
    return launcher.launch()


def _gke(args: argparse.Namespace) -> int:
    launcher = GkeLauncher(
        _cloud_job(args, ships_files=args.build), args.image, args.build, args.service_account
    )
    if args.dry_run:
        print(launcher.describe())
    else:
        launcher.launch()
    return 0


def _cloud_job(args: argparse.Namespace, *, ships_files: bool) -> cloud.CloudJob:
    if not args.hardware:
        raise UserError("Say what to run on, as in --hardware v5e-16.")
    parsed = _parse_job(args.job)
    job = cloud.CloudJob(
        name=args.name,
        command=args.job,
        machines=machines(args.hardware),
        slices=args.slices,
        spot=args.spot,
        restarts=args.restarts,
        env=dict(args.env),
        include=args.include,
    )
    if out := getattr(parsed, "out", None):
        cloud.check_output(str(out))
    if ships_files:
        inputs = [word for word in args.job if word.endswith((".gin", ".py")) and os.path.isfile(word)]
        inputs += [
            str(value)
            for name in ("data", "run", "file", "init_from")
            if (value := getattr(parsed, name, None))
        ]
        for location in (*inputs, *_own_modules(parsed)):
            cloud.check_input(location, job.include)
    return job


def _own_modules(job: argparse.Namespace) -> list[str]:
    """The files and folders here that the job's configs and flags name as modules."""
    from kh_jax.config.gin_files import read_statements

    configs = [*getattr(job, "configs", ()), *filter(None, [getattr(job, "sweep", None)])]
    importing = [text for text in getattr(job, "gin", ()) if "import" in text or "include" in text]
    imports = read_statements(list(filter(os.path.isfile, configs)), importing).imports
    names = [each.statement.module for each in imports]
    names += [*getattr(job, "imports", ()), *filter(None, [getattr(job, "task_module", None)])]
    folders = {".", *(os.path.relpath(os.path.dirname(each.file)) for each in imports if each.file)}
    places = [
        os.path.normpath(os.path.join(folder, name.partition(".")[0])) for folder in folders for name in names
    ]
    return [
        found
        for place in places
        for found, marker in ((f"{place}.py", f"{place}.py"), (place, f"{place}/__init__.py"))
        if os.path.isfile(marker)
    ]


def _parse_job(job: list[str], *, has_stdin: bool = False) -> argparse.Namespace:
    """Finds a mistyped flag now, and not after hours in a queue."""
    if not job:
        raise UserError("Say what to run after `--`, as in `-- train models/base --data CORPUS --out RUN`.")
    known = [name for name in COMMANDS if name != "launch"]
    if job[0] not in known:
        raise UserError(
            f"{job[0]!r} is not a command to launch. Write what would follow `kh-jax`, such as `train`."
            + suggestion(job[0], known)
        )
    parser = argparse.ArgumentParser(prog=f"kh-jax {job[0]}")
    importlib.import_module(f"kh_jax.cli.{job[0]}").add_arguments(parser)
    parsed = parser.parse_args(job[1:])
    if not has_stdin and "-" in (*job, getattr(parsed, "file", None)):
        raise UserError("Standard input does not reach a launched job. Give a file.")
    return parsed


def _add_cloud_arguments(parser: argparse.ArgumentParser, restart_cause: str) -> None:
    parser.add_argument("--name", required=True, help="the job's name")
    parser.add_argument("--hardware", metavar="NAME", help="one slice, such as v5e-16; on GKE also h100-16")
    parser.add_argument("--slices", type=_at_least(1), default=1, metavar="N", help="default: 1")
    parser.add_argument("--spot", action="store_true", help="use Spot VMs, which can be preempted")
    _add_restarts(parser, restart_cause)
    _add_repeated(parser, "--include", "PATH", "a file or folder of yours to send to the hosts")
    _add_repeated(parser, "--env", "NAME=VALUE", "a variable for the job", _variable)


def _add_restarts(parser: argparse.ArgumentParser, cause: str) -> None:
    summary = f"how many times to start again after {cause} (default: 3)"
    parser.add_argument("--restarts", type=_at_least(0), default=3, metavar="N", help=summary)


def _add_repeated(
    parser: argparse.ArgumentParser,
    flag: str,
    metavar: str,
    summary: str,
    kind: Callable[[str], object] = str,
) -> None:
    parser.add_argument(
        flag, action="append", type=kind, default=[], metavar=metavar, help=summary + "; repeatable"
    )


def _options(options: list[str], flag: str) -> list[str]:
    for option in options:
        # sbatch would take a bare word for the script, and run that in place of the job.
        if not option.startswith("-"):
            raise UserError(f"{option!r} is not an option. Write it whole, as in {flag}=--name=value.")
    return options


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return number


def _variable(text: str) -> tuple[str, str]:
    if not re.match(r"[A-Za-z_]\w*=", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    name, _, value = text.partition("=")
    return name, value
