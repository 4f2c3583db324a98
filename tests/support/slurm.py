"""A kill and a requeue under a real SLURM of one node: python tests/support/slurm.py

It needs root, iproute2 and Debian's slurm-wlm. The daemons run in network and process namespaces of their own.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
CommunicationParameters=NoAddrCache
NodeName={host} NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=ALL Default=YES State=UP
"""
EXAMPLE = Path(__file__).parents[2] / "examples/survive.py"


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.strip()


def wait_until(condition, seconds=200):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it took too long"
        time.sleep(0.3)


def submit(folder, tasks, *arguments):
    """Returns the job's id and the file of its output."""
    folder.mkdir()
    command = f"srun --kill-on-bad-exit=0 --no-kill {sys.executable} {EXAMPLE} {' '.join(arguments)}"
    options = (f"--ntasks-per-node={tasks}", "--requeue", "--open-mode=append", f"--chdir={folder}", "--output=output")
    return output_of("sbatch", "--parsable", "--nodes=1", *options, f"--wrap={command}"), folder / "output"


def state_of(job):
    return re.search(r"JobState=(\w+)", output_of("scontrol", "show", "job", job))[1]


def finish(job, output):
    try:
        wait_until(lambda: state_of(job) in ("COMPLETED", "FAILED"), 300)
    except AssertionError:
        print(output_of("scontrol", "show", "job", job), output.read_text()[-3000:])
        raise
    text = output.read_text()
    print(
        f"job {job} is {state_of(job)}:",
        *re.findall(r"(?m)(?:Restart \d|finished step|Restored all|Requeued).*", text),
        sep="\n  ",
    )
    (ending,) = re.findall(r"finished step .*", text) or [text]
    return ending


def run_jobs(folder):
    calm = finish(*submit(folder / "calm", 4, "--spares=0", "--kills"))
    assert finish(*submit(folder / "kill", 5, "--spares=1", "--kills", "50")) == calm
    job, output = submit(folder / "requeue", 5, "--spares=1", "--steps=600", "--kills", "--folder=logs")
    wait_until(lambda: any(path.read_text().count("\n") > 100 for path in output.parent.glob("logs/*/*/metrics.csv")))
    output_of("scancel", "--signal=USR1", job)
    wait_until(lambda: state_of(job) == "PENDING")
    # SLURM would wait for two minutes.
    output_of("scontrol", "update", f"JobId={job}", "StartTime=now")
    assert finish(job, output).startswith("finished step 600 on 4 ranks")
    assert "Restored all states" in output.read_text()


def main():
    if os.getpid() != 1:
        namespaces = ("--net", "--pid", "--fork", "--mount-proc", "--kill-child")
        return subprocess.run(["unshare", *namespaces, sys.executable, __file__]).returncode
    # Without an address beside the loopback one, SLURM's lookups find nothing.
    for command in ("link set lo up", "link add own up type veth peer name other", "address add 10.7.0.1/24 dev own"):
        output_of("ip", *command.split())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "slurm.conf").write_text(CONFIGURATION.format(host=socket.gethostname(), folder=folder))
        os.environ.update(SLURM_CONF=str(folder / "slurm.conf"), OMP_NUM_THREADS="1", RES_OPTIONS="attempts:0")
        for daemon in ("slurmctld", "slurmd"):
            output_of(daemon)
        wait_until(lambda: output_of("sinfo", "--noheader", "--format=%T") == "idle", 60)
        run_jobs(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
