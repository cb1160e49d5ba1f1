"""Run a command beside a real two-node Slurm: `python scripts/slurm_cluster.py COMMAND...`.

The cluster has no authentication, so it lives in network and process namespaces of its own. Nothing outside can reach
it, and it ends with the command. It needs root, and Debian's slurmctld, slurmd, slurm-client and iproute2.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

UNSHARE = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
NODES = {"node1": "10.99.0.1", "node2": "10.99.0.2"}
PROGRAMS = ["unshare", "ip", "slurmctld", "slurmd", "sbatch", "srun", "squeue", "scancel", "scontrol", "sinfo"]
PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
FOLDER_VARIABLE = "SLURM_CLUSTER_FOLDER"

CONFIG = """\
ClusterName=scratch
SlurmctldHost={host}(10.99.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
MessageTimeout=60
KillWait=10
ReturnToService=2
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
NodeName=node1 NodeHostname={host} NodeAddr=10.99.0.1 Port=6821 CPUs=8
NodeName=node2 NodeHostname={host} NodeAddr=10.99.0.2 Port=6822 CPUs=8
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def obstacle() -> str | None:
    """Why the cluster cannot run here."""
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
        return f"these programs are missing: {', '.join(missing)}"
    trial = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    return f"no right to make a namespace: {trial.stderr.strip()}" if trial.returncode else None


def start_cluster(folder: Path) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name, address in NODES.items():  # Slurm resolves no address at all on a machine that has only 127.0.0.1.
        subprocess.run(["ip", "address", "add", f"{address}/32", "dev", "lo"], check=True)
        (folder / name).mkdir()
    (folder / "state").mkdir()
    config = folder / "slurm.conf"
    config.write_text(CONFIG.format(host=socket.gethostname().partition(".")[0], folder=folder))
    os.environ["SLURM_CONF"] = str(config)
    for daemon in [["slurmctld"], *(["slurmd", "-N", name] for name in NODES)]:
        subprocess.run(daemon, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    deadline = time.monotonic() + 120
    states = ["sinfo", "--noheader", "--Node", "--partition=main", "--format=%t"]
    while subprocess.run(states, capture_output=True, text=True).stdout.split() != ["idle"] * len(NODES):
        if time.monotonic() > deadline:
            sys.exit("the cluster did not come up:\n" + "".join(log.read_text() for log in folder.glob("*.log")))
        time.sleep(0.2)


def run_inside(folder: Path, command: list[str]) -> int:
    """This is process 1 of the namespace: it reaps every orphan, and takes the daemons with it when it exits."""
    start_cluster(folder)
    child = os.posix_spawnp(command[0], command, os.environ)
    while True:
        try:
            pid, status = os.wait()
        except KeyboardInterrupt:
            continue  # The command has had it too.
        if pid == child:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


def main(command: list[str]) -> int:
    if not command:
        sys.exit(__doc__)
    if os.getpid() == 1 and FOLDER_VARIABLE in os.environ:
        return run_inside(Path(os.environ[FOLDER_VARIABLE]), command)
    if problem := obstacle():
        sys.exit(f"cannot start Slurm: {problem}")
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        env = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
        env.update({"PATH": PATH, FOLDER_VARIABLE: folder})
        with subprocess.Popen([*UNSHARE, sys.executable, __file__, *command], env=env) as cluster:
            while True:
                try:
                    return cluster.wait()
                except KeyboardInterrupt:
                    continue


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
