"""Cloud TPU against a stand-in gcloud, which runs the real host commands in one folder per host."""

import os
import signal
import subprocess
import time
import types
from pathlib import Path

import pytest

from kh_jax.cli.main import main
from kh_jax.devices.machines import machines
from kh_jax.launch import tpu, tpu_host, tpu_watchdog
from kh_jax.launch.cloud import CloudJob
from kh_jax.launch.queued_resource import QueuedResource

PLACE = ["launch", "tpu", "--no-preflight", "--name", "job", "--zone", "us-east5-b", "--project", "p"]
# Two hosts. The variable is emptied because cluster detection asks a cloud's metadata server.
LAUNCH = [*PLACE, "--hardware", "v5p-8", "--slices", "2", "--spot", "--env", "KH_JAX_CLUSTER="]
# The flags of `gcloud compute tpus queued-resources`, as checked against Google Cloud CLI 528.0.0.
FLAGS = {
    "create": {
        "node-id",
        "node-count",
        "node-prefix",
        "accelerator-type",
        "runtime-version",
        "spot",
        "reserved",
        "metadata-from-file",
    },
    "list": {"format"},
    "scp": {"node", "worker", "scp-flag", "tunnel-through-iap"},
    "ssh": {"node", "worker", "command", "ssh-flag", "tunnel-through-iap"},
    "delete": {"force"},
}
UNTIL_RELEASED = "until [ -e $here/released ]; do sleep 0.02; done"


@pytest.fixture
def cloud(stand_ins, monkeypatch):
    monkeypatch.setattr(tpu, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(tpu, "MAX_MISSED_POLLS", 2)
    monkeypatch.setenv("STAND_IN_HOSTS", "2")
    (stand_ins.folder / "upcoming").write_text("WAITING_FOR_RESOURCES\nACTIVE\n")
    yield stand_ins
    (stand_ins.folder / "released").touch()


def changes(cloud):
    return [call[3] for call in cloud.calls("gcloud") if call[3] in ("create", "delete")]


def on_sleep(patch, sleep):
    """The launcher's own sleeps alone: `subprocess` sleeps too, while it waits for a child."""
    patch.setattr(tpu, "time", types.SimpleNamespace(monotonic=time.monotonic, sleep=sleep))


def leave_running(cloud, job, monkeypatch):
    """Launches the job, and presses Ctrl-C once it runs."""

    def interrupt(_seconds):
        if cloud.attempts(0) and cloud.attempts(1):
            raise KeyboardInterrupt

    cloud.behave(f'echo "before $id" >&2; {UNTIL_RELEASED}; echo "after $id" >&2')
    with monkeypatch.context() as patch:
        on_sleep(patch, interrupt)
        assert main([*LAUNCH, "--", *job]) == 130


def test_a_job_from_request_to_deletion(cloud, job, capfd):
    Path("my configs").mkdir()
    Path("my configs/a.gin").write_text("mine")
    cloud.behave('echo "log $id" >&2; if [ $id = 1 ]; then cat "my configs/a.gin"; fi')
    options = ["--include", "my configs", "--env", "NOTE=a $b 'c'", "--gcloud=--reserved", "--iap"]
    assert main([*LAUNCH, *options, "--", *job]) == 0

    out, err = capfd.readouterr()
    assert out == "mine"
    assert "Attempting to connect" not in err
    for host in (0, 1):
        assert err.count(f"[host-{host}] log {host}\n") == 1
        assert cloud.arguments(host) == ["-m", "kh_jax", *job]
        assert cloud.environment(host)["NOTE"] == "a $b 'c'"
    assert changes(cloud) == ["create", "delete"]
    calls = cloud.calls("gcloud")
    assert {
        "--node-count=2",
        "--accelerator-type=v5p-8",
        "--runtime-version=v2-alpha-tpuv5",
        "--spot",
    } <= set(calls[1])
    for call in calls:
        flags = {word[2:].partition("=")[0] for word in call if word.startswith("--")}
        assert flags - FLAGS[call[3]] == {"zone", "project", "quiet"}
        assert ("tunnel-through-iap" in flags) == (call[3] in ("ssh", "scp"))


def test_dry_run_prints_every_call_and_no_other(cloud, job, capsys):
    assert main([*LAUNCH, "--dry-run", "--", *job]) == 0
    assert cloud.calls("gcloud") == []
    printed = capsys.readouterr().out
    # One host crashes while the other waits for it: that takes every command there is.
    cloud.behave(f"if [ $id = 0 ]; then exit 1; fi; {UNTIL_RELEASED}")
    assert main([*LAUNCH, "--restarts", "0", "--", *job]) == 1
    launched = cloud.calls("gcloud")

    (cloud.bin / "gcloud").unlink()
    (cloud.bin / "gcloud").symlink_to((cloud.bin / "kubectl").resolve())
    subprocess.run(["bash", "-c", printed], check=True)
    assert set(map(tuple, cloud.calls("gcloud")[len(launched) :])) == set(map(tuple, launched))


def test_generated_shell_passes_shellcheck(stand_ins, job, capsys, shellcheck):
    main([*PLACE, "--hardware", "v6e-16", "--dry-run", "--", *job])
    shellcheck(capsys.readouterr().out)
    shellcheck(tpu_host.script(CloudJob("job", job, machines("v6e-16"))))
    for name in ("INSTALL", "RECEIVED", "STATUS", "KILL", "NEW_OUTPUT", "ALL_OUTPUT"):
        shellcheck(getattr(tpu_host, name))
    resource = QueuedResource("job", "z")
    for script in (tpu_host.start(5, True), tpu_watchdog.script(resource, 1), tpu_watchdog.check(resource)):
        shellcheck(script)


@pytest.mark.parametrize(("hardware", "cluster"), [("v5e-8", False), ("v5e-16", True)])
def test_only_several_hosts_look_for_a_cluster(stand_ins, job, capsys, hardware, cluster):
    main([*PLACE, "--hardware", hardware, "--dry-run", "--", *job])
    printed = capsys.readouterr().out
    assert ("KH_JAX_CLUSTER=auto" in printed) == cluster
    assert "--node-id=kh-jax-job --accelerator-type=v5litepod-" in printed


@pytest.mark.parametrize("last_status", [75, 137])
def test_preemption_gets_new_hosts_and_uses_no_restart(cloud, job, monkeypatch, last_status):
    cloud.behave(f"exit $((attempt == 1 ? {last_status} : 0))")
    attempt = tpu.TpuLauncher._attempt

    def preempted_once(launcher, *arguments):
        """The service reports a preemption only after the launcher has seen the hosts stop."""
        status = attempt(launcher, *arguments)
        if cloud.attempts() == 1:
            (cloud.folder / "states").write_text("SUSPENDING\nSUSPENDING\nSUSPENDED\n")
        return status

    monkeypatch.setattr(tpu.TpuLauncher, "_attempt", preempted_once)
    assert main([*LAUNCH, "--restarts", "0", "--", *job]) == 0
    assert changes(cloud) == ["create", "delete"] * 2
    assert cloud.attempts(0) == cloud.attempts(1) == 2


@pytest.mark.parametrize(
    ("behaviour", "attempts", "status"),
    [
        ("exit $((id == 1 ? 2 : 134))", 1, 2),
        ("exit 1", 2, 1),
        ("exit $((attempt > 3 ? 0 : id ? 69 : 134))", 4, 0),
        ("exit $((attempt < 3 ? 75 : 0))", 3, 0),
        (f"if [ $attempt = 2 ]; then exit 0; elif [ $id = 0 ]; then exit 1; fi; {UNTIL_RELEASED}", 2, 0),
    ],
)
def test_restarts_on_the_same_hosts(cloud, job, behaviour, attempts, status):
    cloud.behave(behaviour)
    assert main([*LAUNCH, "--restarts", "1", "--", *job]) == status
    assert cloud.attempts(0) == cloud.attempts(1) == attempts
    assert changes(cloud) == ["create", "delete"]


@pytest.mark.parametrize(
    ("mishap", "restarts"), [("touch ~/unreachable", "1"), ("echo SUSPENDED >>$here/states", "0")]
)
def test_hosts_that_vanish_in_the_middle_are_replaced(cloud, job, mishap, restarts):
    cloud.behave(f"if [ $attempt$id = 11 ]; then {mishap}; {UNTIL_RELEASED}; fi")
    assert main([*LAUNCH, "--restarts", restarts, "--", *job]) == 0
    assert changes(cloud) == ["create", "delete"] * 2


def test_a_failed_install_starts_nothing_and_deletes(cloud, job, capfd):
    (cloud.folder / "python3.fails").touch()
    assert main([*LAUNCH, "--restarts", "0", "--", *job]) == 1
    assert "python3: no" in capfd.readouterr().err
    assert cloud.attempts() == 0
    assert changes(cloud) == ["create", "delete"]


def test_the_job_outlives_the_launcher_which_can_join_it_again(cloud, job, monkeypatch, capfd):
    leave_running(cloud, job, monkeypatch)
    assert "kh-jax-job still exists" in capfd.readouterr().err

    assert main([*LAUNCH, "--", *job, "--steps", "9"]) == 2
    assert "running a different command" in capfd.readouterr().err

    on_sleep(monkeypatch, lambda _seconds: (cloud.folder / "released").touch())
    assert main([*LAUNCH, "--keep", "--max-hours", "100", "--", *job]) == 0
    assert int((cloud.folder / "hosts/0/watchdog/deadline").read_text()) > time.time() + 99 * 3600
    assert cloud.attempts(0) == cloud.attempts(1) == 1
    assert changes(cloud) == ["create"]

    capfd.readouterr()
    assert main([*PLACE, "--logs"]) == 0
    assert "[host-1] before 1\n[host-1] after 1\n" in capfd.readouterr().out
    assert main([*PLACE, "--delete", "--dry-run"]) == 0
    assert changes(cloud) == ["create"]
    assert main([*LAUNCH, "--delete", "--", *job]) == 0
    assert changes(cloud) == ["create", "delete"]


@pytest.mark.parametrize(
    ("states", "message", "expected"),
    [
        ("ACCEPTED\nFAILED", "could not provide", ["create", "delete"]),
        ("ACCEPTED\nDELETING", "Someone deleted", ["create"]),
        ("ACTIVE\nSUSPENDING USER", "Someone deleted", ["create"]),
    ],
)
def test_it_does_not_ask_again_when_that_cannot_help(cloud, job, capsys, states, message, expected):
    (cloud.folder / "upcoming").write_text(states + "\n")
    assert main([*LAUNCH, "--", *job]) == 2
    assert message in capsys.readouterr().err
    assert changes(cloud) == expected


def test_a_short_outage_is_waited_out(cloud, job):
    (cloud.folder / "upcoming").write_text("ACTIVE\nACTIVE\nOFFLINE\nOFFLINE\nACTIVE\n")
    assert main([*LAUNCH, "--", *job]) == 0
    assert changes(cloud) == ["create", "delete"]
    assert cloud.attempts() == 1


def test_a_long_outage_is_a_transient_error_and_deletes_nothing(cloud, job, capsys):
    (cloud.folder / "upcoming").write_text("ACCEPTED\nOFFLINE\n")
    assert main([*LAUNCH, "--", *job]) == 69
    assert "still exists" in capsys.readouterr().err and changes(cloud) == ["create"]


def test_an_unresponsive_host_is_noticed_within_a_quarter_of_an_hour(stand_ins, job, monkeypatch):
    monkeypatch.setenv("STAND_IN_HOSTS", "2")
    (stand_ins.folder / "upcoming").write_text("ACTIVE\n")
    clock = stand_ins.folder / "clock"
    clock.touch()

    def now():
        return sum(map(float, clock.read_text().split()))

    def sleep(seconds):
        if stand_ins.attempts(1) and not unreachable_at:
            (stand_ins.folder / "hosts/1/unreachable").touch()
            unreachable_at.append(now())
        clock.write_text(f"{clock.read_text()}{seconds}\n")

    unreachable_at = []
    monkeypatch.setattr(tpu, "time", types.SimpleNamespace(monotonic=now, sleep=sleep))
    stand_ins.behave(UNTIL_RELEASED)
    try:
        assert main([*LAUNCH, "--restarts", "0", "--", *job]) == 1
    finally:
        (stand_ins.folder / "released").touch()
    assert changes(stand_ins) == ["create", "delete"] and 8 * 60 < now() - unreachable_at[0] < 15 * 60


def is_gone(cloud):
    return not (cloud.folder / "states").exists()


def test_without_its_launcher_a_tpu_deletes_itself_once_the_job_has_ended(
    cloud, job, monkeypatch, wait_until
):
    monkeypatch.setattr(tpu_watchdog, "IDLE_SECONDS", 2)
    leave_running(cloud, job, monkeypatch)
    time.sleep(3.5)
    assert not is_gone(cloud)
    (cloud.folder / "released").touch()
    wait_until(lambda: is_gone(cloud), 20)
    assert changes(cloud) == ["create"]


def test_a_tpu_that_arrives_after_its_launcher_was_killed_deletes_itself(cloud, job, monkeypatch, wait_until):
    monkeypatch.setattr(tpu_watchdog, "FIRST_IDLE_SECONDS", 1)
    monkeypatch.setattr(tpu.TpuLauncher, "_release_or_report_resource", lambda _: None)
    on_sleep(monkeypatch, lambda _: signal.default_int_handler(signal.SIGINT, None))
    assert main([*LAUNCH, "--", *job]) == 130
    wait_until(lambda: is_gone(cloud), 20)
    assert changes(cloud) == ["create"] and not cloud.attempts()


@pytest.mark.parametrize("is_watched", [False, True])
def test_at_the_time_limit_the_job_saves_and_even_a_kept_tpu_goes(
    cloud, job, monkeypatch, wait_until, is_watched
):
    deadlines = []

    def sleep(seconds):
        if cloud.attempts(0) and cloud.attempts(1) and not deadlines:
            for file in cloud.folder.glob("hosts/*/watchdog/deadline"):
                deadlines.append(int(file.read_text()) - time.time())
                (new := file.with_name("new")).write_text("0")
                new.replace(file)
            if not is_watched:
                raise KeyboardInterrupt
        time.sleep(seconds)

    monkeypatch.setattr(tpu_watchdog, "POLL_SECONDS", 0.8 if is_watched else 0.3)
    on_sleep(monkeypatch, sleep)
    cloud.behave(f"trap 'touch $here/saved.$id; exit 75' TERM; {UNTIL_RELEASED}")
    assert main([*LAUNCH, "--keep", "--max-hours", "2", "--", *job]) == (124 if is_watched else 130)
    wait_until(lambda: is_gone(cloud), 20)
    assert deadlines == pytest.approx([7200] * 2, abs=90)
    assert len(list(cloud.folder.glob("saved.*"))) == 2 and cloud.attempts() == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGTERM])
def test_a_signal_while_it_is_queued_withdraws_the_request(cloud, job, monkeypatch, number):
    # Under nohup, or in the background, the tests would start with these ignored.
    before = signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    on_sleep(monkeypatch, lambda _: os.kill(os.getpid(), number) or time.sleep(5))
    try:
        assert main([*LAUNCH, "--", *job]) in (130, 143)
    finally:
        signal.signal(number, before)
    assert changes(cloud) == ["create", "delete"]


def test_no_job_starts_on_a_tpu_that_could_not_delete_itself(cloud, job, capfd):
    (cloud.folder / "forbidden").touch()
    assert main([*LAUNCH, "--keep", "--", *job]) == 2
    stderr = capfd.readouterr().err
    assert "PERMISSION_DENIED" in stderr and "roles/tpu.admin" in stderr
    assert changes(cloud) == ["create", "delete"] and not cloud.attempts()
    assert main([*LAUNCH, "--no-watchdog", "--", *job]) == 0


@pytest.mark.parametrize("edit", ["file", "variable", "code"])
def test_the_same_command_after_an_edit_does_not_join_the_old_job(cloud, job, monkeypatch, capfd, edit):
    Path("mine.py").write_text("old")
    monkeypatch.setenv("NOTE", "old")
    monkeypatch.setattr(f"{__name__}.LAUNCH", [*LAUNCH, "--include", "mine.py", "--env", "NOTE"])
    leave_running(cloud, job, monkeypatch)
    if edit == "file":
        Path("mine.py").write_text("new")
    elif edit == "variable":
        monkeypatch.setenv("NOTE", "new")
    else:
        monkeypatch.setattr("kh_jax.launch.bundle.wheel", lambda: b"new")
    assert main([*LAUNCH, "--", *job]) == 2
    assert "other code, files or --env values" in capfd.readouterr().err and changes(cloud) == ["create"]


def test_a_copy_that_only_claims_success_is_noticed_and_made_without_the_agent(
    cloud, job, monkeypatch, capfd
):
    monkeypatch.setenv("SSH_AUTH_SOCK", "agent-without-the-key")
    assert main([*LAUNCH, "--restarts", "0", "--", *job]) == 0
    (cloud.folder / "copies-nothing").touch()
    assert main([*LAUNCH, "--restarts", "0", "--", *job]) == 1
    assert "did not reach every host" in capfd.readouterr().err
