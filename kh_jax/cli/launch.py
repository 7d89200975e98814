"""kh-jax launch local|slurm|tpu|gke [options] [--dry-run] -- COMMAND ..."""

import argparse
import importlib
import importlib.util
import logging
import os
import re
import uuid
from collections.abc import Callable
from typing import Any

from kh_jax.cli.main import COMMANDS
from kh_jax.devices.hardware import hardware
from kh_jax.devices.machines import machines
from kh_jax.errors import UserError, suggestion
from kh_jax.launch import cloud, local, shell, tpu_host
from kh_jax.launch.bundle import Bundle
from kh_jax.launch.gke import GkeLauncher, on_gke
from kh_jax.launch.queued_resource import QueuedResource, require_gcloud
from kh_jax.launch.slurm import SlurmJob
from kh_jax.launch.tpu import TpuLauncher

_Run = Callable[[argparse.Namespace], int]

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    systems = parser.add_subparsers(required=True, metavar="SYSTEM")

    def system(name: str, summary: str, start: _Run) -> argparse.ArgumentParser:
        usage = "%(prog)s [options] [--dry-run] -- COMMAND ..."
        chosen = systems.add_parser(name, help=summary, description=summary + ".", usage=usage)
        chosen.add_argument("--dry-run", action="store_true", help="print what would be run, and run nothing")
        chosen.add_argument(
            "--no-preflight",
            action="store_true",
            help="do not check the job's configs, data and places first",
        )
        if name != "tpu":
            chosen.add_argument(
                "--parallel", type=_at_least(1), metavar="N", help="share a sweep's rows among N such jobs"
            )
        summary = "a variable for the job, by default with its value here; the value is kept secret"
        _add_repeated(chosen, "--env", "NAME[=VALUE]", summary, _variable)
        chosen.add_argument("job", nargs=argparse.REMAINDER, metavar="COMMAND", help="any kh-jax command")
        chosen.set_defaults(start=start, parallel=None, volume=[])
        return chosen

    here = system("local", "Several processes on this machine", _local)
    here.add_argument("--processes", type=_at_least(1), default=1, metavar="N", help="default: 1")
    here.add_argument(
        "--restarts", type=_at_least(0), metavar="N", help="after a crash (default: 0, or 3 with --parallel)"
    )

    slurm = system("slurm", "A Slurm batch job that requeues itself", _slurm)
    slurm.add_argument("--nodes", type=_at_least(1), default=1, metavar="N", help="default: 1")
    slurm.add_argument("--gpus-per-node", type=_at_least(1), metavar="N", help="each GPU gets a task")
    _add_restarts(slurm)
    _add_repeated(slurm, "--sbatch", "OPTION", "an option for sbatch, as in --sbatch=--time=4:00:00")

    tpu = system("tpu", "Cloud TPU slices, restarted after preemption", _tpu)
    _add_cloud_arguments(tpu)
    tpu.add_argument("--zone", required=True, help="such as us-east5-b")
    tpu.add_argument("--project", help="default: gcloud's")
    _add_repeated(tpu, "--gcloud", "OPTION", "an option for `queued-resources create`: --gcloud=--reserved")
    tpu.add_argument("--iap", action="store_true", help="reach hosts that have no public address through IAP")
    tpu.add_argument("--keep", action="store_true", help="keep the TPU after the job ends, until --max-hours")
    tpu.add_argument(
        "--no-watchdog", action="store_true", help="the TPU never deletes itself, and has no time limit"
    )
    instead = tpu.add_mutually_exclusive_group()
    instead.add_argument("--logs", action="store_true", help="only print every host's output so far")
    instead.add_argument("--delete", action="store_true", help="only delete the TPU, ending its job")

    gke = system("gke", "A JobSet on GKE, with TPUs or GPUs", _gke)
    _add_cloud_arguments(gke)
    gke.add_argument("--image", required=True, help="the container image")
    gke.add_argument(
        "--build", action="store_true", help="first build the image from this kh_jax, and push it"
    )
    gke.add_argument(
        "--service-account", metavar="NAME", help="a Kubernetes account that may use your bucket"
    )
    _add_repeated(gke, "--volume", "CLAIM:PATH", "mount a PersistentVolumeClaim there on every host", _volume)
    _add_repeated(gke, "--selector", "LABEL=VALUE", "one more label that the nodes must have", _label)


def run(args: argparse.Namespace) -> int:
    args.job = args.job[1:] if args.job[:1] == ["--"] else args.job
    return args.start(args)


def _local(args: argparse.Namespace) -> int:
    if args.parallel and args.processes > 1:
        raise UserError(
            "--parallel gives each process rows of its own, and --processes all of them each row. Give one."
        )
    parsed = _parse_job(args, has_stdin=args.processes == 1)
    restarts = 3 * bool(args.parallel) if args.restarts is None else args.restarts
    job = local.LocalJob(
        args.job, args.parallel or args.processes, bool(args.parallel), restarts, dict(args.env)
    )
    if gpus := len(local.gpus()):
        devices = args.processes if args.parallel or args.processes > 1 else gpus
    else:
        each = os.environ.get("JAX_NUM_CPU_DEVICES", "1")
        known = (
            each.isdecimal()
            and not importlib.util.find_spec("libtpu")
            and "device_count" not in os.environ.get("XLA_FLAGS", "")
        )
        devices = args.processes * int(each) if known else 0
    _preflight(args, parsed, devices=devices or None, hosts=args.processes)
    if args.dry_run:
        print(job.describe())
        return 0
    return job.launch()


def _slurm(args: argparse.Namespace) -> int:
    parsed = _parse_job(args)
    job = SlurmJob(
        args.job,
        args.nodes,
        args.gpus_per_node,
        args.restarts,
        _options(args.sbatch, "--sbatch"),
        args.parallel,
        dict(args.env),
    )
    _preflight(args, parsed, devices=job.devices, hosts=job.devices or 1)
    print(job.describe() if args.dry_run else job.launch())
    return 0


def _preflight(args: argparse.Namespace, parsed: argparse.Namespace, **facts: Any) -> None:
    if not args.no_preflight:
        from kh_jax.cli import preflight

        try:
            preflight.check(args.job[0], parsed, preflight.LaunchPreflight(**facts, env=dict(args.env)))
        except UserError as error:
            raise UserError(f"{error}\nNothing was launched. --no-preflight skips these checks.") from None


def _cloud_preflight(
    args: argparse.Namespace, parsed: argparse.Namespace, job: cloud.CloudJob, ships_files: bool
) -> None:
    chosen = hardware(args.hardware)
    facts = {"hardware": chosen, "cloud": job, "ships_files": ships_files, "slices": job.slices}
    _preflight(args, parsed, devices=chosen.chips * job.slices, hosts=job.hosts, **facts)


def _tpu(args: argparse.Namespace) -> int:
    resource = QueuedResource(args.name, args.zone, args.project, args.iap)
    if args.logs or args.delete:
        # A COMMAND is allowed, so that the flag can be added to the line that launched the job.
        command = resource.ssh(tpu_host.ALL_OUTPUT) if args.logs else resource.delete()
        if args.dry_run:
            print(f"{shell.HEADER}{command}")
            return 0
        require_gcloud()
        return command.run().returncode
    job, parsed = _cloud_job(args, ships_files=True)
    launcher = TpuLauncher(
        job, resource, gcloud=_options(args.gcloud, "--gcloud"), keep=args.keep, watchdog=not args.no_watchdog
    )
    _cloud_preflight(args, parsed, job, True)
    if args.dry_run:
        print(launcher.describe())
        return 0
    return launcher.launch()


def _gke(args: argparse.Namespace) -> int:
    job, parsed = _cloud_job(args, ships_files=args.build)
    launcher = GkeLauncher(
        job, args.image, args.build, args.service_account, dict(args.selector), args.parallel
    )
    _cloud_preflight(args, parsed, job, args.build)
    if job.spot:
        log.warning(
            "A Spot pod has 15 s to save. If that is too short, the work since its last checkpoint is lost, "
            "which Training.save_minutes bounds."
        )
    if args.dry_run:
        print(launcher.describe())
    else:
        launcher.launch()
    return 0


def _cloud_job(args: argparse.Namespace, *, ships_files: bool) -> tuple[cloud.CloudJob, argparse.Namespace]:
    if not args.hardware:
        raise UserError("Say what to run on, as in --hardware v5e-16.")
    parsed, chosen = _parse_job(args), machines(args.hardware)
    job = cloud.CloudJob(
        name=args.name,
        command=args.job,
        machines=on_gke(chosen, dict(args.selector)) if "selector" in args else chosen,
        slices=args.slices,
        spot=args.spot,
        restarts=args.restarts,
        env=dict(args.env),
        max_hours=args.max_hours,
        bundle=Bundle(args.include, [value for _, value in args.env]),
        volumes=dict(args.volume),
    )
    if out := getattr(parsed, "out", None):
        job.check_output(str(out))
    if ships_files:
        if files := job.bundle.files:
            log.info("%d of your files go to the hosts.", len(files))
        inputs = [word for word in args.job if word.endswith((".gin", ".py")) and os.path.isfile(word)]
        inputs += [
            str(value)
            for name in ("data", "run", "file", "init_from", "teacher")
            if (value := getattr(parsed, name, None))
        ]
        if args.job[0] != "prepare" and getattr(parsed, "keyphrases", None) not in (None, "tfidf", "gold"):
            inputs.append(parsed.keyphrases)
        for location in (*inputs, *getattr(parsed, "files", ()), *_own_modules(parsed)):
            job.check_input(location)
    return job, parsed


def _own_modules(job: argparse.Namespace) -> list[str]:
    """The files and folders here that the job's configs and flags name as modules."""
    from kh_jax.config.gin_files import read_statements

    configs = [*getattr(job, "configs", ()), *filter(None, [getattr(job, "sweep", None)])]
    importing = [text for text in getattr(job, "gin", ()) if "import" in text or "include" in text]
    imports = read_statements(list(filter(os.path.isfile, configs)), importing).imports
    names = [each.statement.module for each in imports if not each.statement.module.startswith("kh_jax.")]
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


def _parse_job(args: argparse.Namespace, *, has_stdin: bool = False) -> argparse.Namespace:
    """Finds a mistyped flag now, and not after hours in a queue. Parallel jobs are told to share their
    rows."""
    job = args.job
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
    if args.parallel:
        if job[0] != "sweep" or parsed.jobs > 1:
            raise UserError("--parallel shares the rows of a sweep. Launch `sweep`, without --jobs.")
        job += ["--share", uuid.uuid4().hex[:12]]
    return parsed


def _add_cloud_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", required=True, help="the job's name")
    parser.add_argument("--hardware", metavar="NAME", help="one slice, such as v5e-16; on GKE also h100-16")
    parser.add_argument("--slices", type=_at_least(1), default=1, metavar="N", help="default: 1")
    parser.add_argument("--spot", action="store_true", help="use Spot VMs, which can be preempted")
    _add_restarts(parser)
    _add_repeated(parser, "--include", "PATH", "a file or folder of yours to send to the hosts")
    parser.add_argument(
        "--max-hours",
        type=_hours,
        default=cloud.DEFAULT_HOURS,
        metavar="H",
        help=f"save and give the machines up after this long (default: {cloud.DEFAULT_HOURS:g})",
    )


def _add_restarts(parser: argparse.ArgumentParser) -> None:
    summary = "how many times to start again after a crash (default: 3)"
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


def _hours(text: str) -> float:
    if not 0 < float(text) < 1e5:
        raise argparse.ArgumentTypeError("must be above 0 and below 100000")
    return float(text)


def _variable(text: str) -> tuple[str, str]:
    """No message repeats the text, which may be a secret."""
    name, is_given, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise argparse.ArgumentTypeError(
            "give NAME or NAME=VALUE, with letters, digits and underscores in NAME"
        )
    if not is_given and name not in os.environ:
        shown = name if name.isupper() else "that name"
        raise argparse.ArgumentTypeError(f"{shown} is not set here. Export it, or give NAME=VALUE")
    return name, value if is_given else os.environ[name]


def _label(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([\w./-]+)=([\w.-]*)", text, re.ASCII)):
        raise argparse.ArgumentTypeError(f"{text!r} is not LABEL=VALUE")
    return match[1], match[2]


def _volume(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([a-z0-9][a-z0-9.-]*):(/[^:]+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not CLAIM:/PATH")
    return match[1], os.path.normpath(match[2])
