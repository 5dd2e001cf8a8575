"""Real mounts stand in for a bucket's, under its client's name. bindfs makes the FUSE ones."""

import re
import sys

import pytest

from support.processes import missing, require_program, run_command, run_script, warnings_in

MOUNTPOINT = "mount -t tmpfs mountpoint-s3"


def mounted(command):
    """Runs a command with the mount at `a bucket`, in namespaces that end with it."""
    require_program(command.split()[0])
    mount = f"mkdir -p disk 'a bucket' && {command} 'a bucket'"
    isolated = [require_program("unshare"), "-Urmpf", "--mount-proc", "--kill-child"]
    if run_command([*isolated, "sh", "-c", mount], code=None).returncode != 0:
        missing(f"this is not allowed here: {command}")
    # Inline, since the namespace's end would kill a helper before it had cleaned up.
    return [*isolated, "sh", "-c", f'export STEPRING_FLUSHER=inline; {mount} && "$@"', "sh"]


@pytest.mark.parametrize(
    ("command", "clients"),
    [
        (MOUNTPOINT, ["mountpoint-s3"]),
        ("bindfs -o subtype=gcsfuse disk", ["gcsfuse"]),
        ("bindfs -o subtype=glusterfs disk", []),
    ],
)
def test_start_warns_once_of_a_bucket_and_of_no_other_mount(command, clients):
    script = """
        import stepring
        for _ in range(2):
            stepring.start(dir="a bucket/runs", run="job").close()
    """
    warnings = warnings_in(run_script(script, prefix=mounted(command)).stderr)
    assert [re.search(r"store \((.*)\).*STEPRING_DIR", each)[1] for each in warnings] == clients


def test_doctor_fails_a_run_directory_on_a_bucket():
    command = [*mounted(MOUNTPOINT), sys.executable, "-m", "stepring", "doctor"]
    result = run_command(command, env={"STEPRING_DIR": "a bucket/runs", "COLUMNS": "400"}, code=1)
    assert re.search(r"FAIL +run directory .*mountpoint-s3.*STEPRING_DIR", result.stdout)
