"""A real Podman with folders of its own, and two stand-in GPUs through CDI."""

import json
import os
import tempfile
from pathlib import Path

import pytest

from imagebuild.launchers.launch import Mount
from imagebuild.oci.manifests import digest_of
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site
from imagebuild.util.files import write_atomically
from tests.support.cli import imagebuild
from tests.support.hosts import AWKWARD, OLD, V100, with_nvidia_smi
from tests.support.podman import podman_in
from tests.support.processes import output_of
from tests.support.registry import running_registry
from tests.support.small_image import in_zstd, load, own_namespace, read_report, small_image

pytestmark = pytest.mark.extended

IMAGE = "localhost/small:1"


def cdi_specification():
    nodes = [{"path": f"/dev/nvidia{n}", "hostPath": "/dev/null"} for n in range(2)]
    devices = {"0": nodes[:1], "1": nodes[1:], "all": nodes}
    listed = [{"name": n, "containerEdits": {"deviceNodes": d}} for n, d in devices.items()]
    return {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": listed}


@pytest.fixture(scope="module")
def podman_env():
    with tempfile.TemporaryDirectory(prefix="podman-") as name:
        home = Path(name)
        write_atomically(home / "cdi/nvidia.json", json.dumps(cdi_specification()))
        with_nvidia_smi(home / "bin", V100)
        env = os.environ | podman_in(home)
        env["PATH"] = f"{home}/bin:{env['PATH']}"
        load(small_image(OLD), IMAGE, engine="podman", env=env)
        yield env


@pytest.fixture(autouse=True)
def _nothing_told_yet(podman_env, tmp_path):
    podman_env["XDG_CACHE_HOME"] = str(tmp_path / "cache")


def test_the_script(podman_env, write_launcher, data_folder):
    script = write_launcher(
        "podman",
        IMAGE,
        command=("report", *AWKWARD),
        mounts=(Mount(str(data_folder), "/data"),),
        variables=(("TEXT", " ".join(AWKWARD[:6])),),
    )

    said = output_of(script, env=podman_env, cwd=data_folder)

    report = read_report(said)
    assert (report["shm_kib"], report["stack_kib"]) == (str(1024**2), str(32 * 1024))
    assert report["memlock_kib"] == "unlimited" or f"only {report['memlock_kib']} KiB" in said
    assert report["gpus"].split() == ["0", "1"]
    assert (report["arguments"], report["TEXT"]) == (AWKWARD, " ".join(AWKWARD[:6]))
    assert report["data"] == report["files"] == "samples.bin"


def test_run_gives_one_gpu_and_never_a_size_with_host_ipc(podman_env, data_folder):
    options = ["--engine=podman", "--gpus=1", "--ipc=host"]

    result = imagebuild("run", IMAGE, *options, env=podman_env, cwd=data_folder)

    report = read_report(result.stdout)
    assert (report["gpus"], report["stack_kib"]) == ("1", str(64 * 1024))
    assert report["ipc"] == own_namespace("ipc")
    assert (report["first_process"] == "podman-init") != ("Install catatonit" in result.stderr)


def test_it_pulls_layers_in_zstd(podman_env):
    with running_registry() as running:
        registry = Registry(Reference.parse(f"{running.host}/ml"), Site())
        image = in_zstd(small_image(OLD))
        registry.put_manifest(registry.upload_image(image)[0], "zstd")
        output_of("podman", "rmi", "--force", IMAGE, env=podman_env)  # or it would have the layers
        try:
            pull = ["podman", "pull", "--quiet", "--tls-verify=false", f"{running.host}/ml:zstd"]
            assert (
                output_of(*pull, env=podman_env).strip()
                == digest_of(image.config).partition(":")[2]
            )
        finally:
            load(small_image(OLD), IMAGE, engine="podman", env=podman_env)
