"""A real Slurm cluster of one node, which can reach nothing but its own loopback."""

import contextlib
import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

from support.processes import missing, require_program, run_command, wait_until

CLUSTER, PARTITION, NODE = "bench", "train", "node1"

_PROGRAMS = ("unshare", "nsenter", "ip", "munged", "slurmctld", "slurmd", "sbatch")
# With PIDs of its own, so that the kernel ends all that is in it, detached helpers included.
_ISOLATED = ("unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")

_CONFIGURATION = """\
ClusterName={cluster}
SlurmctldHost=localhost(127.0.0.1)
NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=8
PartitionName={partition} Nodes={node} Default=YES
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
ProctrackType=proctrack/linuxproc
KillWait=1
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
"""

# The first process of the namespace. It ends when its input does, so also if pytest is killed.
_BOOT = """
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, getaddrinfo finds no IPv4 for Slurm
munged --force --socket="$PWD/munge.socket" --key-file="$PWD/munge.key" \
  --pid-file="$PWD/munged.pid" --seed-file="$PWD/munged.seed" --log-file="$PWD/munged.log"
slurmctld -D &
slurmd -D -N "$1" &
touch booted
read -r
"""


class Slurm:
    def __init__(self, home, holder):
        self._home = home
        self._holder = holder
        self._inside = ("nsenter", f"--target={holder}", "--net", "--uts")

    @contextlib.contextmanager
    def network(self):
        """Servers that this thread starts meanwhile listen on the cluster's loopback."""
        with open("/proc/thread-self/ns/net") as own, open(f"/proc/{self._holder}/ns/net") as its:
            _enter(its)
            try:
                yield
            finally:
                _enter(own)

    def run(self, *command, env=None, **options):
        """Run a command where Slurm's clients find this cluster."""
        env = {"SLURM_CONF": str(self._home / "slurm.conf"), **(env or {})}
        return run_command([*self._inside, *command], env=env, **{"timeout": 60, **options})

    def submit(self, script, *options, env=None):
        """The id of a new batch job. Its output goes to `slurm.out`."""
        output = ("--output=slurm.out", "--open-mode=append")
        submitted = self.run("sbatch", "--parsable", *output, *options, "--wrap", script, env=env)
        return submitted.stdout.strip()

    def states(self):
        """Of the jobs that have yet to end."""
        return self.run("squeue", "--noheader", "--format=%T").stdout.split()

    def requeue(self, job):
        self.run("scontrol", "requeue", job)
        wait_until(lambda: self.states() == ["PENDING"], what="the first attempt to end")
        # Not in two minutes, nor in this second, for which the job's credential is revoked.
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now+1")

    def wait(self):
        wait_until(lambda: not self.states(), timeout=60, what="all jobs to end")

    def is_ready(self):
        return self.run("sinfo", "--noheader", "--format=%t", code=None).stdout.strip() == "idle"


@contextlib.contextmanager
def slurm_cluster():
    for program in _PROGRAMS:
        require_program(program)
    if os.geteuid() != 0 or run_command([*_ISOLATED, "true"], code=None).returncode != 0:
        missing("a private Slurm cluster needs root, with the right to make namespaces")
    # Not pytest's directory, whose name can be too long for a socket's.
    with tempfile.TemporaryDirectory(prefix="slurm-") as directory:
        home = Path(directory)
        _configure(home)
        with (
            open(home / "log", "w") as log,
            subprocess.Popen(
                [*_ISOLATED, "bash", "-ec", _BOOT, "boot", NODE],
                cwd=home,
                env={"PATH": os.environ["PATH"], "SLURM_CONF": str(home / "slurm.conf")},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            ) as holder,
        ):
            try:
                wait_until((home / "booted").exists, what="Slurm's daemons to start")
                slurm = Slurm(home, holder.pid)
                wait_until(slurm.is_ready, what="the node to be idle")
                yield slurm
            finally:
                print((home / "log").read_text())  # which pytest shows after a failure


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
        raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")


def _configure(home):
    for name in ("state", "spool"):
        (home / name).mkdir()
    (home / "munge.key").touch(0o600)
    (home / "munge.key").write_bytes(os.urandom(128))
    (home / "slurm.conf").write_text(
        _CONFIGURATION.format(cluster=CLUSTER, partition=PARTITION, node=NODE, home=home)
    )
