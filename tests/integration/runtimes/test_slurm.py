"""A real Slurm with two nodes of two stand-in GPUs, in a network namespace of its own."""

import json
import os
import socket
import stat
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.cli import COMMAND
from tests.support.hosts import AWKWARD, OLD
from tests.support.processes import daemon, output_of, wait_until
from tests.support.small_image import read_report
from tests.support.tools import debian_files

pytestmark = pytest.mark.extended

CONFIGURATION = """\
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={home}/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
MailProg=/bin/true
PluginDir={plugins}
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmdSpoolDir={home}/spool-%n
SlurmdPidFile={home}/slurmd-%n.pid
GresTypes=gpu
NodeName=a NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=2 Gres=gpu:2
NodeName=b NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=2 Gres=gpu:2
PartitionName=all Nodes=a,b Default=YES State=UP
"""
# Slurm resolves no name at all unless there is an address besides 127.0.0.1.
NAMESPACE = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && touch up && exec sleep 3600"


def configure(home, root):
    """Returns the variables that Slurm's programs need."""
    [libraries] = {path.parent for path in root.glob("usr/lib/*/slurm-wlm")}
    host = socket.gethostname().partition(".")[0]
    text = CONFIGURATION.format(host=host, home=home, plugins=libraries / "slurm-wlm")
    (home / "slurm.conf").write_text(text)
    (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-1]\n")
    for index, minor in enumerate((3, 5)):
        os.mknod(home / f"gpu{index}", stat.S_IFCHR | 0o666, os.makedev(1, minor))
    (home / "munge.key").write_bytes(os.urandom(128))
    for name in ("slurmctld", "slurmd", "slurmstepd"):  # under Debian's names they ignore GPUs
        (home / name).symlink_to(root / f"usr/sbin/{name}-wlm")
    (home / "yhrun").symlink_to(root / "usr/bin/srun")
    return {
        "SLURM_CONF": f"{home}/slurm.conf",
        "LD_LIBRARY_PATH": f"{libraries}:{libraries}/slurm-wlm:{root}/usr/lib",
    }


@pytest.fixture(scope="module")
def on_login_node(apptainer_env):
    """Runs a command where Slurm answers, under a login node's small memlock."""
    root = debian_files("slurmctld", "slurmd", "slurm-client", "munge")
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, ExitStack() as daemons:
        home, log = Path(name), Path(name, "log")
        env = apptainer_env | configure(home, root)
        env["PATH"] = f"{home}:{root}/usr/bin:{root}/usr/sbin:{env['PATH']}"

        def start(*command):
            return daemons.enter_context(daemon(*command, log=log, env=env, cwd=home))

        enter = [
            "nsenter",
            "--net",
            f"--target={start('unshare', '-n', 'sh', '-c', NAMESPACE).pid}",
        ]
        wait_until((home / "up").exists, log)
        files = ("key-file", "socket", "pid-file", "seed-file")
        start("munged", "-Ff", *(f"--{file}={home}/munge.{file.split('-')[0]}" for file in files))
        wait_until((home / "munge.socket").exists, log)
        start(*enter, "slurmctld", "-D")
        for node in "ab":
            start(*enter, "slurmd", "-D", "-N", node, "-d", home / "slurmstepd")
        idle = [*enter, "sinfo", "--noheader", "--states=idle", "--responding", "--format=%D"]
        wait_until(lambda: subprocess.run(idle, env=env, capture_output=True).stdout == b"2\n", log)

        def run(*command, cwd):
            return output_of(*enter, "prlimit", "--memlock=65536:", *command, env=env, cwd=cwd)

        yield run


def test_a_job_on_two_nodes_under_the_sites_own_srun(on_login_node, sif, write_launcher, tmp_path):
    settings = {"nodes": 2, "gpu_count": 2, "torchrun": True, "srun": "yhrun"}
    script = write_launcher("slurm", sif, command=("python", *AWKWARD), **settings)

    on_login_node("env", "SLURM_LABELIO=1", "sbatch", "--wait", "-o", "log", script, cwd=tmp_path)

    lines = (tmp_path / "log").read_text().splitlines()
    first, second = (
        read_report("\n".join(line for line in lines if line.startswith(f"{task}:")))
        for task in range(2)
    )
    assert first["arguments"] == second["arguments"]
    assert first["arguments"][:2] == ["--nnodes=2", "--nproc-per-node=2"]
    assert first["arguments"][5:] == ["--no-python", "python", *AWKWARD]
    assert (second["CUDA_VISIBLE_DEVICES"], second["stack_kib"]) == ("0,1", str(32 * 1024))
    assert second["memlock_kib"] == output_of("sh", "-c", "ulimit -Hl").strip()


def test_srun_starts_a_modules_python(on_login_node, sif, write_launcher, tmp_path):
    python = write_launcher("module", sif).parents[1] / "wrappers" / OLD.id / "python"

    report = read_report(on_login_node("srun", "--gres=gpu:1", python, "x.py", cwd=tmp_path))

    assert (report["arguments"], report["CUDA_VISIBLE_DEVICES"]) == (["x.py"], "0")
    assert report["memlock_kib"] == output_of("sh", "-c", "ulimit -Hl").strip()


def test_doctor_describes_a_node_from_inside_a_job(on_login_node, tmp_path):
    on_login_node(
        "srun", "-o", "node.json", "-e", "log", *COMMAND, "doctor", "--json", cwd=tmp_path
    )

    assert json.loads((tmp_path / "node.json").read_text())["format"] == 1
