"""`--launcher slurm` against a real Slurm of two nodes."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil
import pytest

from scripts import slurm_cluster
from tests.helpers import DEBUG_MODEL, titan_test
from tests.launch.faults import FAULTS, entry, fault_entry
from tests.launch.project import Project, level_of, rotating
from tests.launch.running import Running, is_alive, wait_until

HELD_TIMEOUT = 45
WHOLE_NODE = "--cpus-per-task=8"


@dataclass
class Cluster:
    root: psutil.Process
    env: dict

    @property
    def prefix(self):
        return ["nsenter", f"--target={self.root.pid}", "--net"]

    def command(self, *args):
        env = {**os.environ, **self.env}
        return subprocess.check_output([*self.prefix, *args], env=env, text=True, cwd="/").strip()

    def start(self, folder, suite, *flags, env=()):
        return Running(folder, suite, "--launcher", "slurm", *flags, prefix=self.prefix, env={**self.env, **dict(env)})

    def queue(self):
        """Each job's id, by its name."""
        return dict(map(str.split, self.command("squeue", "--noheader", "--format=%j %i").splitlines()))

    def job_of(self, test):
        return next((job for name, job in self.queue().items() if name.startswith(f"titan-test-{test}-")), None)

    def submit(self, *flags):
        return self.command("sbatch", "--parsable", "--output=/dev/null", *flags)

    def our_processes(self, node=None):
        found = [process for process in self.root.children(recursive=True) if "boot.py" in _command_line(process)]
        return [process for process in found if node in (None, process.environ().get("SLURMD_NODENAME"))]


def _command_line(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


@pytest.fixture(scope="module")
def cluster():
    if obstacle := slurm_cluster.obstacle():
        pytest.skip(f"no Slurm: {obstacle}")
    pytest.importorskip("submitit")
    # The cluster ends when its input closes, so it cannot outlive pytest.
    command = [sys.executable, slurm_cluster.__file__, "sh", "-c", 'echo "$SLURM_CONF"; cat']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        config = process.stdout.readline().strip()
        assert config, "the cluster did not start"
        [root] = psutil.Process(process.pid).children()
        yield Cluster(root, {"SLURM_CONF": config, "PATH": slurm_cluster.PATH})


@pytest.fixture(scope="module")
def held(cluster, tmp_path_factory):
    """Another runner, whose job waits in the queue while the tests run."""
    suite = entry("held", "habits.py", "none", ngpu=1, timeout=HELD_TIMEOUT, slurm={"hold": True})
    with cluster.start(tmp_path_factory.mktemp("held"), suite) as running:
        running.job = wait_until(lambda: cluster.job_of("held"), "the held job")
        running.since = time.monotonic()
        yield running


@pytest.fixture(scope="module")
def run(cluster, held, tmp_path_factory):
    entries = [
        f'[[test]]\nname = "fsdp"\nconfig = "{DEBUG_MODEL}"\nnnodes = 2\noverrides = ["--training.steps 4"]\n',
        entry("hang", "faulty.py", "sleep", 3, nnodes=2, stall_timeout=15),
        fault_entry("raise"),
        entry("no_partition", "habits.py", "none", slurm={"partition": "nowhere"}),
        entry("too_many_nodes", "habits.py", "none", nnodes=4),
    ]
    with cluster.start(tmp_path_factory.mktemp("a földer"), "".join(entries)) as running:
        return running.finish()


def waiting(name, **settings):
    return entry(name, "habits.py", "wait", **{"ngpu": 1, "stall_timeout": 600, **settings})


def assert_not_the_tests_fault(test, text):
    assert text in test.reason
    assert (test.status, test.diagnosis.kind, test.culprit_ranks) == ("failed", "infrastructure", [])


def test_four_ranks_on_two_nodes_match_one_rank(run):
    test = run["fsdp"]
    assert (test.status, test.jobs[0].launcher, test.jobs[0].exit_codes) == ("passed", "slurm", [0] * 4), test.reason
    assert run.check("fsdp", "matches").passed and len(test.steps) == 4
    log = (run.out / "fsdp/logs/run1/slurm.log").read_text()
    assert "node1 runs ranks 0 to 1" in log and "node2 runs ranks 2 to 3" in log


def test_the_users_files_are_isolated_on_one_node_and_across_two(cluster, tmp_path):
    project = Project(tmp_path)
    suite = rotating("one_node") + rotating("two_nodes", "nnodes = 2")
    with cluster.start(project.cwd, suite, env=project.env) as running:
        run = running.finish()
    assert [(test.status, test.warnings) for test in run.result.tests] == [("passed", [])] * 2, run.process.stdout
    assert [level_of(run, name) for name in ("one_node", "two_nodes")] == ["overlay", "landlock"]
    assert project.changed() == set()


def test_a_hang_on_the_second_node_names_its_rank(run):
    assert (run["hang"].status, run["hang"].culprit_ranks) == ("timeout", [3])
    assert "rank 3 never reached all_reduce #5: it is stuck in faulty.py:" in run["hang"].reason


def test_a_crash_is_the_tests_own(run):
    assert (run["raise"].status, run["raise"].diagnosis.kind, run["raise"].culprit_ranks) == FAULTS["raise"][:3]


def test_a_refused_submission_is_no_failure_of_the_test(run):
    assert_not_the_tests_fault(run["no_partition"], "Slurm refused the job: invalid partition specified: nowhere")
    assert_not_the_tests_fault(run["too_many_nodes"], "Slurm refused the job")


def test_ctrl_c_cancels_our_jobs_and_no_others(cluster, held, tmp_path):
    theirs = cluster.submit("--job-name=theirs", "--wrap=sleep 3600")
    with cluster.start(tmp_path, waiting("running") + waiting("pending", slurm={"hold": True})) as running:
        running.wait_for_log("running", "waiting")
        wait_until(lambda: cluster.job_of("pending"), "the pending job")
        ranks = cluster.our_processes()
        running.process.send_signal(signal.SIGINT)
        run = running.finish()
    assert set(cluster.queue().values()) == {theirs, held.job}
    assert run.process.returncode == 130
    assert [test.status for test in run.result.tests] == ["interrupted"] * 2
    assert ranks and not any(map(is_alive, ranks))
    cluster.command("scancel", theirs)


def test_what_others_do_to_a_job_is_no_failure_of_the_test(cluster, tmp_path):
    entries = [
        waiting("preempted", slurm={"nodelist": "node1"}),
        waiting("graceful", slurm={"nodelist": "node2", "partition": "graceful"}),
        waiting("cancelled", slurm={"nodelist": "node2"}),
    ]
    with cluster.start(tmp_path, "".join(entries)) as running:
        for name in ("preempted", "graceful", "cancelled"):
            running.wait_for_log(name, "waiting")
        cluster.command("scancel", cluster.job_of("cancelled"))
        for node in slurm_cluster.NODES:
            cluster.submit("--partition=urgent", f"--nodelist={node}", WHOLE_NODE, "--wrap=true")
        run = running.finish()
    assert_not_the_tests_fault(run["preempted"], "was preempted")
    assert_not_the_tests_fault(run["graceful"], "preempted")
    assert_not_the_tests_fault(run["cancelled"], "was cancelled by someone else")


def test_a_lost_node_is_no_failure_of_the_test(cluster, tmp_path):
    suite = waiting("vanished", ngpu=2, nnodes=2) + waiting("down", slurm={"nodelist": "node2"})
    with cluster.start(tmp_path, suite.replace('"wait"', '"endless"', 1)) as running:
        running.wait_for_log("down", "waiting")
        records = running.out / "_running/vanished/records/run1/rank1.jsonl"
        wait_until(lambda: records.exists() and '"step"' in records.read_text(), "the first step")
        job = cluster.job_of("vanished")
        on_node = [process for process in cluster.our_processes("node2") if process.environ()["SLURM_JOB_ID"] == job]
        on_node[0].kill()
        wait_until(lambda: not cluster.job_of("vanished"), "the job to end")
        cluster.command("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=planted")
        run = running.finish()
    cluster.command("scontrol", "update", "NodeName=node2", "State=IDLE")
    assert_not_the_tests_fault(run["vanished"], "lost a node: node2 stopped answering")
    assert_not_the_tests_fault(run["down"], "lost a node")


def test_our_options_win_over_exported_ones_and_drained_nodes_are_waited_for(cluster, tmp_path):
    exported = {"SBATCH_PARTITION": "nowhere", "SBATCH_JOB_NAME": "theirs", "SBATCH_WAIT": "1"}
    cluster.command("scontrol", "update", "NodeName=node2", "State=DRAIN", "Reason=planted")
    suite = entry("drained", "habits.py", "none", ngpu=2, nnodes=2)
    with cluster.start(tmp_path, suite, "--slurm", "partition=main", env=exported) as running:
        job = wait_until(lambda: cluster.job_of("drained"), "the job")
        wait_until(lambda: cluster.command("squeue", "-h", "-j", job, "-o", "%r") != "None", "Slurm's reason")
        time.sleep(3)  # The runner asks for the job's state meanwhile.
        cluster.command("scontrol", "update", "NodeName=node2", "State=RESUME")
        run = running.finish()
    assert run["drained"].status == "passed", run["drained"].reason


def test_time_in_the_queue_does_not_count(cluster, held):
    time.sleep(max(0, held.since + HELD_TIMEOUT + 1 - time.monotonic()))
    cluster.command("scontrol", "release", held.job)
    run = held.finish()
    assert run["held"].status == "passed", run["held"].reason
    assert run["held"].seconds < HELD_TIMEOUT < run.result.seconds
    assert cluster.queue() == {}


def test_a_resource_that_the_runner_sets_is_refused_before_anything_is_submitted(cluster, tmp_path):
    (tmp_path / "suite.toml").write_text(waiting("wide", slurm={"nodes": 3}))
    args = ["run", "out", "--suite", "suite.toml", "--launcher", "slurm", "--device", "cpu"]
    process = titan_test(*args, cwd=tmp_path, env=cluster.env)
    assert process.returncode == 2
    assert "'wide'" in process.stderr and "'nodes' is set by the runner" in process.stderr
