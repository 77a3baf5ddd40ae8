"""Someone who only pulls images: a real registry and engine, and a stand-in for the GPU."""

import json
import os
import subprocess

import pytest

from imagebuild.model.report import Check, Report, Status
from imagebuild.oci.evidence import REPORT_TYPE, attach
from imagebuild.oci.manifests import digest_of
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site
from tests.support.cli import imagebuild
from tests.support.hosts import (
    H800,
    MIDDLE,
    NEW,
    OLD,
    RTX_5090,
    V100,
    torch_claims,
    with_nvidia_smi,
)
from tests.support.registry import running_registry
from tests.support.small_image import read_report, small_image

FAILED = torch_claims("2.10.0", "12.8", "9.10.2", "sm_70 sm_90 sm_120", "525.60.13")
WAITING = torch_claims("2.11.0", "12.8", "9.10.2", "sm_70 sm_90 sm_120", "525.60.13")


@pytest.fixture(scope="module")
def registry():
    with running_registry() as running:
        client = Registry(Reference.parse(f"{running.host}/ml"), Site())
        for claims in (OLD, MIDDLE, NEW, FAILED, WAITING):
            image = small_image(claims)
            manifest, _ = client.upload_image(image)
            check = Check("import", Status.FAILED if claims is FAILED else Status.PASSED, "")
            report = Report(digest_of(image.config), (check,))
            attach(client, manifest, {REPORT_TYPE: json.dumps(report.as_json()).encode()})
            tags = (
                [f"candidate-{claims.id}"] if claims is WAITING else [claims.id, f"{claims.id}-1"]
            )
            for tag in tags:
                client.put_manifest(manifest, tag)
        yield running


@pytest.fixture
def run(registry, gpu_engine, tmp_path):
    def run(listing, *arguments, status=0, **more):
        env = gpu_engine | with_nvidia_smi(tmp_path / "bin", listing)
        env |= {"IMAGEBUILD_REPOSITORY": f"{registry.host}/ml"} | more
        env["XDG_CACHE_HOME"] = str(tmp_path / "cache")  # other tests build images into theirs
        return imagebuild("run", *arguments, cwd=tmp_path, env=env, status=status)

    return run


def layers_fetched(registry):
    layers = {blob.digest for claims in (OLD, MIDDLE, NEW) for blob in small_image(claims).layers}
    asked = [path.rpartition("/")[2] for method, path, _ in registry.requests() if method == "GET"]
    return [name for name in asked if name in layers]


@pytest.mark.parametrize(
    ("listing", "best", "passed_over"),
    [(V100, OLD, "gpu-arch-unsupported"), (H800, MIDDLE, "driver-too-old"), (RTX_5090, NEW, "")],
    ids=["V100", "H800", "RTX 5090"],
)
def test_the_best_image_is_chosen_and_no_layer_fetched(run, registry, listing, best, passed_over):
    before = layers_fetched(registry)

    result = run(listing, "torch", "--dry-run")

    assert result.stdout.split()[-1] == f"{registry.host}/ml:{best.id}"
    assert f"Chose {registry.host}/ml:{best.id}" in result.stderr
    assert passed_over in result.stderr
    assert layers_fetched(registry) == before


@pytest.mark.parametrize(
    ("listing", "name", "cause"),
    [
        (V100, "torch==2.9.0", "gpu-arch-unsupported"),
        (H800, f"REPOSITORY:{NEW.id}", "driver-too-old"),
        (RTX_5090, OLD.id, "gpu-arch-unsupported"),
    ],
    ids=["V100", "H800", "RTX 5090"],
)
def test_what_cannot_run_is_refused_before_the_pull(run, registry, listing, name, cause):
    before = layers_fetched(registry)

    result = run(listing, name.replace("REPOSITORY", f"{registry.host}/ml"), status=1)

    assert f"{cause}: " in result.stderr
    assert layers_fetched(registry) == before


def test_the_choice_is_pulled_run_on_the_gpu_and_found_again_offline(run, registry, gpu_engine):
    reference = f"{registry.host}/ml:{MIDDLE.id}"

    report = read_report(run(H800, "torch").stdout)
    offline = run(H800, "--", "report", IMAGEBUILD_REPOSITORY="")
    forced = run(V100, reference, "--force", "--gpus=1")

    subprocess.run(["docker", "rmi", reference], env=os.environ | gpu_engine, check=True)
    assert (report["image"], report["gpus"]) == (MIDDLE.id, "all")
    assert layers_fetched(registry)
    assert read_report(offline.stdout)["image"] == MIDDLE.id
    assert read_report(forced.stdout)["gpus"] == "1"
    assert "no code for the Tesla V100" in forced.stderr


def test_an_unknown_tag_is_named(run, registry):
    assert "There is no image" in run(H800, f"{registry.host}/ml:absent", status=2).stderr
