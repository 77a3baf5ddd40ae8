"""The real Apptainer: its script, `run`, and the module under both module systems."""

import resource
import shutil

import pytest

from imagebuild.launchers.launch import Mount
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site
from tests.support.cli import imagebuild
from tests.support.hosts import AWKWARD, OLD, RTX_5090, V100, with_nvidia_smi, write_program
from tests.support.processes import output_of
from tests.support.registry import running_registry
from tests.support.small_image import in_zstd, read_report, small_image
from tests.support.tools import conda_program

pytestmark = pytest.mark.extended

HARD_MEMLOCK = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
MEMLOCK_KIB = "unlimited" if HARD_MEMLOCK == resource.RLIM_INFINITY else str(HARD_MEMLOCK // 1024)
LOW_MEMLOCK = ["prlimit", "--memlock=65536:"]


def test_the_script_raises_the_limits(apptainer_env, sif, write_launcher, data_folder):
    script = write_launcher(
        "apptainer",
        sif,
        mounts=(Mount(str(data_folder), "/data"),),
        variables=(("TEXT", " ".join(AWKWARD[:6])),),
    )
    env = apptainer_env | {"PYTHONPATH": "/the/hosts", "IMAGEBUILD_GPUS": "0,2"}

    report = read_report(output_of(*LOW_MEMLOCK, script, "report", *AWKWARD, env=env))

    assert (report["memlock_kib"], report["stack_kib"]) == (MEMLOCK_KIB, str(32 * 1024))
    assert report["shm_kib"] == str(shutil.disk_usage("/dev/shm").total // 1024)
    assert (report["arguments"], report["TEXT"]) == (AWKWARD, " ".join(AWKWARD[:6]))
    assert (report["data"], report["CUDA_VISIBLE_DEVICES"]) == ("samples.bin", "0,2")
    assert (report["PYTHONPATH"], report["IMAGEBUILD_LAUNCHED"]) == ("", "1")


def test_run_uses_apptainer_and_the_labels_of_a_sif(apptainer_env, sif, tmp_path):
    def run(listing, status):
        with_nvidia_smi(tmp_path, listing)
        env = apptainer_env | {"PATH": f"{tmp_path}:{apptainer_env['PATH']}"}
        command = ["sh", "-c", 'report "$@"; which nvidia-smi', "sh", *AWKWARD]
        return imagebuild("run", sif, "--gpus=0", "--", *command, env=env, status=status)

    assert "gpu-arch-unsupported" in run(RTX_5090, status=1).stderr
    report = read_report(run(V100, status=0).stdout)
    assert (report["memlock_kib"], report["stack_kib"]) == (MEMLOCK_KIB, str(64 * 1024))
    assert (report["arguments"], report["CUDA_VISIBLE_DEVICES"]) == (AWKWARD, "0")


def test_run_pulls_through_apptainer_where_no_other_engine_answers(apptainer_env, tmp_path):
    for engine in ("docker", "podman"):
        write_program(tmp_path, engine, "#!/bin/sh\nexit 1\n")
    env = apptainer_env | {"PATH": f"{tmp_path}:{apptainer_env['PATH']}", "DOCKER_HOST": ""}
    with running_registry() as running:
        registry = Registry(Reference.parse(f"{running.host}/ml"), Site())
        registry.put_manifest(registry.upload_image(in_zstd(small_image(OLD)))[0], OLD.id)

        env |= {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        command = ["--", "sh", "-c", "report; touch ~/saved"]
        result = imagebuild("run", f"{running.host}/ml:{OLD.id}", *command, env=env, cwd=tmp_path)

    assert read_report(result.stdout)["image"] == OLD.id
    assert list(tmp_path.glob("cache/imagebuild/containers/home@*/saved"))  # a third party's


@pytest.mark.parametrize(
    ("package", "program"),
    [("environment-modules", "bin/modulecmd"), ("lmod", "lmod/lmod/libexec/lmod")],
)
def test_a_module_runs_python_in_the_image(package, program, apptainer_env, sif, write_launcher):
    env = apptainer_env | {"MODULEPATH": str(write_launcher("module", sif).parent)}
    loading = output_of(conda_program(package) / program, "bash", "load", OLD.id, env=env)
    session = f'{loading}\npython "$@"'

    report = read_report(output_of(*LOW_MEMLOCK, "bash", "-c", session, "sh", *AWKWARD, env=env))

    assert (report["image"], report["arguments"]) == (OLD.id, AWKWARD)
    assert (report["memlock_kib"], report["stack_kib"]) == (MEMLOCK_KIB, str(32 * 1024))
