"""`kh-jax launch local|slurm|tpu|gke [options] [--dry-run] -- COMMAND ...`

Runs any other kh-jax command as a job. The command's flags, configs and files are checked first (the
preflight), so that a mistake shows before the job waits in a queue. The launchers are in `kh_jax.launch`.
"""

import argparse
import importlib
import importlib.util
import logging
import os
import uuid
from typing import Any

from kh_jax.cli.launch_flags import add_arguments as add_arguments
from kh_jax.cli.main import COMMANDS
from kh_jax.devices.hardware import hardware
from kh_jax.devices.machines import machines
from kh_jax.errors import UserError, did_you_mean
from kh_jax.launch import cloud, local, shell, tpu_host
from kh_jax.launch.bundle import Bundle
from kh_jax.launch.gke import GkeLauncher, on_gke
from kh_jax.launch.queued_resource import QueuedResource, require_gcloud
from kh_jax.launch.slurm import SlurmJob
from kh_jax.launch.tpu import TpuLauncher

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    args.job = args.job[1:] if args.job[:1] == ["--"] else args.job
    launchers = {"local": _launch_local, "slurm": _launch_slurm, "tpu": _launch_tpu, "gke": _launch_gke}
    return launchers[args.system](args)


def _launch_local(args: argparse.Namespace) -> int:
    if args.parallel and args.processes > 1:
        raise UserError(
            "--parallel trains different runs in each process, and --processes trains one run across all "
            "processes. Give one of the two."
        )
    parsed = _parse_job(args, has_stdin=args.processes == 1)
    default_restarts = 3 if args.parallel else 0
    job = local.LocalJob(
        args.job,
        processes=args.parallel or args.processes,
        independent=bool(args.parallel),
        restarts=default_restarts if args.restarts is None else args.restarts,
        env=dict(args.env),
    )
    _preflight(args, parsed, devices=_local_device_count(args), hosts=args.processes)
    return _describe_or_launch(args, job)


def _local_device_count(args: argparse.Namespace) -> int | None:
    """Returns how many devices one local job will train on, or None if that is unknown before JAX starts."""
    if gpus := len(local.gpus()):
        return args.processes if args.parallel or args.processes > 1 else gpus
    per_process = os.environ.get("JAX_NUM_CPU_DEVICES", "1")
    is_known = (
        per_process.isdecimal()
        and not importlib.util.find_spec("libtpu")
        and "device_count" not in os.environ.get("XLA_FLAGS", "")
    )
    return args.processes * int(per_process) if is_known and int(per_process) else None


def _describe_or_launch(
    args: argparse.Namespace, launcher: local.LocalJob | TpuLauncher | GkeLauncher
) -> int:
    if args.dry_run:
        print(launcher.describe())
        return 0
    return launcher.launch()


def _launch_slurm(args: argparse.Namespace) -> int:
    parsed = _parse_job(args)
    job = SlurmJob(
        args.job,
        args.nodes,
        args.gpus_per_node,
        args.restarts,
        _checked_options(args.sbatch, "--sbatch"),
        args.parallel,
        dict(args.env),
    )
    _preflight(args, parsed, devices=job.devices, hosts=job.devices or 1)
    print(job.describe() if args.dry_run else job.launch())
    return 0


def _preflight(args: argparse.Namespace, parsed: argparse.Namespace, **job_settings: Any) -> None:
    """Checks the job unless --no-preflight is given. `job_settings` are fields of `LaunchPreflight`."""
    if not args.no_preflight:
        from kh_jax.cli import preflight

        try:
            preflight.check(
                args.job[0], parsed, preflight.LaunchPreflight(**job_settings, env=dict(args.env))
            )
        except UserError as error:
            raise UserError(f"{error}\nNothing was launched. --no-preflight skips these checks.") from None


def _cloud_preflight(
    args: argparse.Namespace, parsed: argparse.Namespace, job: cloud.CloudJob, ships_files: bool
) -> None:
    target = hardware(args.hardware)
    _preflight(
        args,
        parsed,
        devices=target.chips * job.slices,
        hosts=job.hosts,
        slices=job.slices,
        hardware=target,
        cloud=job,
        ships_files=ships_files,
    )


def _launch_tpu(args: argparse.Namespace) -> int:
    resource = QueuedResource(args.name, args.zone, args.project, args.iap)
    if args.logs or args.delete:
        # Any COMMAND is ignored, so that these flags can be added to the line that launched the job.
        command = resource.ssh(tpu_host.ALL_OUTPUT) if args.logs else resource.delete()
        if args.dry_run:
            print(f"{shell.HEADER}{command}")
            return 0
        require_gcloud()
        return command.run().returncode
    job, parsed = _cloud_job(args, ships_files=True)
    launcher = TpuLauncher(
        job,
        resource,
        gcloud=_checked_options(args.gcloud, "--gcloud"),
        keep=args.keep,
        watchdog=not args.no_watchdog,
    )
    _cloud_preflight(args, parsed, job, ships_files=True)
    return _describe_or_launch(args, launcher)


def _launch_gke(args: argparse.Namespace) -> int:
    job, parsed = _cloud_job(args, ships_files=args.build)
    launcher = GkeLauncher(
        job, args.image, args.build, args.service_account, dict(args.selector), args.parallel
    )
    _cloud_preflight(args, parsed, job, ships_files=args.build)
    if job.spot:
        log.warning(
            "A Spot pod has 15 s to save. If that is too short, the work since its last checkpoint is lost. "
            "Training.save_minutes sets the time between checkpoints."
        )
    return _describe_or_launch(args, launcher)


def _cloud_job(args: argparse.Namespace, *, ships_files: bool) -> tuple[cloud.CloudJob, argparse.Namespace]:
    """Returns the job and its command's parsed arguments, after checking that the hosts can reach its paths.

    `ships_files` is whether the launcher sends local files to the hosts. If not, the inputs may be in the
    user's own image, so they are not checked.
    """
    if not args.hardware:
        raise UserError("Say what to run on, as in --hardware v5e-16.")
    parsed, slice_machines = _parse_job(args), machines(args.hardware)
    job = cloud.CloudJob(
        name=args.name,
        command=args.job,
        machines=on_gke(slice_machines, dict(args.selector)) if "selector" in args else slice_machines,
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
        for location in (*inputs, *getattr(parsed, "files", ()), *_user_module_paths(parsed)):
            job.check_input(location)
    return job, parsed


def _user_module_paths(parsed: argparse.Namespace) -> list[str]:
    """Returns the local .py files and packages that the job's configs and flags import."""
    from kh_jax.config.gin_files import read_statements

    configs = [*getattr(parsed, "configs", ()), *filter(None, [getattr(parsed, "sweep", None)])]
    import_bindings = [text for text in getattr(parsed, "gin", ()) if "import" in text or "include" in text]
    imports = read_statements(list(filter(os.path.isfile, configs)), import_bindings).imports
    names = [each.statement.module for each in imports if not each.statement.module.startswith("kh_jax.")]
    names += [*getattr(parsed, "imports", ()), *filter(None, [getattr(parsed, "task_module", None)])]
    folders = {".", *(os.path.relpath(os.path.dirname(each.file)) for each in imports if each.file)}
    stems = [
        os.path.normpath(os.path.join(folder, name.partition(".")[0])) for folder in folders for name in names
    ]
    return [
        path
        for stem in stems
        for path, marker in ((f"{stem}.py", f"{stem}.py"), (stem, f"{stem}/__init__.py"))
        if os.path.isfile(marker)
    ]


def _parse_job(args: argparse.Namespace, *, has_stdin: bool = False) -> argparse.Namespace:
    """Parses the job's command, so that a mistyped flag fails now and not after hours in a queue.

    With --parallel, this also appends `--share` to `args.job`, so that the jobs divide the sweep's runs.
    """
    job = args.job
    if not job:
        raise UserError("Say what to run after `--`, as in `-- train models/base --data CORPUS --out RUN`.")
    known = [name for name in COMMANDS if name != "launch"]
    if job[0] not in known:
        raise UserError(
            f"{job[0]!r} is not a command to launch. Write what would follow `kh-jax`, such as `train`."
            + did_you_mean(job[0], known)
        )
    parser = argparse.ArgumentParser(prog=f"kh-jax {job[0]}")
    importlib.import_module(f"kh_jax.cli.{job[0]}").add_arguments(parser)
    parsed = parser.parse_args(job[1:])
    if not has_stdin and "-" in (*job, getattr(parsed, "file", None)):
        raise UserError("Standard input does not reach a launched job. Give a file.")
    if args.parallel:
        if job[0] != "sweep" or parsed.jobs > 1:
            raise UserError("--parallel divides a sweep's runs among jobs. Launch `sweep`, without --jobs.")
        job += ["--share", uuid.uuid4().hex[:12]]
    return parsed


def _checked_options(options: list[str], flag: str) -> list[str]:
    for option in options:
        # sbatch would treat a bare word as the script's name, and run that instead of the job.
        if not option.startswith("-"):
            raise UserError(f"{option!r} is not an option. Write it whole, as in {flag}=--name=value.")
    return options
