"""Starting an image that was built with no engine: from a SIF, or loaded into an engine."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from imagebuild.engine import ledger
from imagebuild.launchers import launcher_files
from imagebuild.launchers.launch import Launch
from imagebuild.model.needs import RunDefaults
from imagebuild.model.report import Check, Report, Status
from imagebuild.oci.evidence import REPORT_TYPE, attach
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site
from imagebuild.util.files import cache_folder, write_atomically
from tests.support.cli import imagebuild
from tests.support.hosts import OLD as PLAIN
from tests.support.hosts import write_program
from tests.support.labelled import PASSED
from tests.support.processes import output_of
from tests.support.registry import running_registry
from tests.support.small_image import load, read_report, small_image
from tests.support.stored import as_if_built, from_blobs, new_layer
from tests.support.tools import conda_program
from tests.support.workspace import Workspace

pytestmark = pytest.mark.extended

OLD = replace(PLAIN, recipe="0" * 64)
AXES = {"framework": "torch==2.6.0", "cuda": "12.4", "python": ["3.11", "3.12"]}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A matrix on a host with no engine, whose only Apptainer is one that has been fetched."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    (cache_folder("tools") / "apptainer").symlink_to(conda_program("apptainer"))
    for engine in ("docker", "podman"):
        env = write_program(tmp_path / "bin", engine, "#!/bin/sh\nexit 1\n")
    env |= {"DOCKER_HOST": "", "APPTAINER_NO_PRIVS": "1", "IMAGEBUILD_ENGINE": "none"}
    env["APPTAINER_CONFIGDIR"] = str(tmp_path / "apptainer")
    (tmp_path / "my project").mkdir()
    return Workspace(tmp_path / "my project", env).write(AXES)


def build(project, claims=OLD, *more_layers):
    image = from_blobs(small_image(claims))
    config = json.loads(image.config)
    config["rootfs"]["diff_ids"] += [layer.diff_id for layer in more_layers]
    image = replace(image, config=json.dumps(config).encode(), layers=image.layers + more_layers)
    as_if_built(image, f"{project.repository}:{claims.id}", project / "matrix.yaml")
    ledger.save_report(Report(image.id, (Check("a", Status.PASSED, ""),)))


def started(project, *arguments, **options):
    done = project.run("run", *arguments, **options)
    return read_report(done.stdout)["image"], done.stderr


def test_run_finds_the_exported_sif_and_knows_when_it_is_stale(project, tmp_path):
    assert "has not been built" in project.run("run", OLD.id, status=2).stderr
    build(project)
    for name in ([OLD.id], []):
        assert f"export {OLD.id} --format sif" in project.run("run", *name, status=2).stderr

    project.run("export", OLD.id, "--format", "sif", "-o", tmp_path / "no suffix")

    for name in ([OLD.id], []):
        image, said = started(project, *name)
        assert (image, "stale" in said) == (OLD.id, False)
    build(project, OLD, new_layer())
    assert "is stale: it does not hold" in started(project, OLD.id)[1]
    (project / "matrix.lock").write_text("")
    said = started(project, OLD.id, env={"IMAGEBUILD_ENGINE": ""})[1]
    assert "is stale: the matrix" in said
    assert f"--format sif -o '{tmp_path}/no suffix'" in said


@pytest.mark.slow
def test_a_file_that_now_holds_another_image_is_not_started(project):
    other = replace(OLD, id=OLD.id.replace("3.12", "3.11"))
    for claims in (OLD, other):
        build(project, claims)
        project.run("export", claims.id, "-o", f"{OLD.id}.sif")
    assert "only from a SIF" in project.run("run", OLD.id, status=2).stderr


@pytest.mark.slow
def test_a_published_image_becomes_a_sif_that_starts_with_no_registry(project, tmp_path):
    with running_registry() as running:
        project.repository = f"{running.host}/ml"
        registry = Registry(Reference.parse(project.repository), Site())
        manifest, _ = registry.upload_image(small_image(OLD))
        attach(registry, manifest, {REPORT_TYPE: PASSED})
        registry.put_manifest(manifest, OLD.id)
        reference = f"{project.repository}:{OLD.id}"
        imagebuild("export", reference, "--format", "sif", cwd=tmp_path, env=project.env)
        project.write(AXES).run("export", OLD.id, "--format", "sif")
    assert (tmp_path / f"{OLD.id}.sif").exists()
    assert started(project, reference, "--engine", "apptainer")[0] == OLD.id
    elsewhere = imagebuild("run", "torch", cwd=tmp_path, env=project.env)
    assert read_report(elsewhere.stdout)["image"] == OLD.id


def test_run_and_the_launchers_find_a_sif_by_its_link_or_beside_the_matrix(project, tmp_path):
    build(project)
    project.run("export", OLD.id, "-o", tmp_path / "far away.sif")
    launch = Launch(f"{project.repository}:{OLD.id}", OLD.id, inputs="base=1")
    folder = project / "dockerfiles" / OLD.id
    for runtime in ("apptainer", "slurm", "module"):
        for name, file in launcher_files(
            runtime, launch.with_defaults(RunDefaults(), None)
        ).items():
            assert str(tmp_path).encode() not in file.data
            write_atomically(folder / name, file.data, executable=file.executable)
    project.run("launcher", OLD.id, "--for", "apptainer", "-o", tmp_path / "printed")
    write_program(tmp_path / "bin", "srun", '#!/bin/bash\nshift 3\nexec "$@"\n')
    env = os.environ | project.env | {"SLURM_SUBMIT_DIR": str(project.folder)}
    scripts = [
        folder / "run-apptainer.sh",
        folder / f"wrappers/{OLD.id}/in-image",
        Path(shutil.copy(folder / "job.sbatch", tmp_path)),  # as Slurm does
        tmp_path / "printed/run-apptainer.sh",
    ]

    def all_start():
        for script in scripts:
            assert read_report(output_of(script, "report", env=env))["image"] == OLD.id

    all_start()
    assert "is stale" in output_of("bash", "-c", '"$0" true 2>&1', scripts[0], env=env)
    (tmp_path / "far away.sif").rename(project / f"{OLD.id}.sif")
    all_start()
    assert started(project, OLD.id)[0] == OLD.id


def test_with_no_apptainer_either_run_says_how_to_get_one(project):
    build(project)
    (cache_folder("tools") / "apptainer").unlink()
    assert "imagebuild shell" in project.run("run", OLD.id, status=3).stderr


def test_an_engine_is_given_the_stored_image_once(project, engine):
    project.env = {}
    reference = f"{project.repository}:{OLD.id}"
    load(small_image(replace(OLD, id="older")), reference)
    older = engine.image(reference).id
    build(project)
    try:
        assert "Loading" not in project.run("run", OLD.id, "--dry-run").stderr
        image, said = started(project, "--no-cache")
        assert (image, "Loading" in said) == (OLD.id, True)
        image, said = started(project, OLD.id, "--no-cache")
        assert (image, "Loading" in said) == (OLD.id, False)
    finally:
        project.remove_images(engine)
        engine.remove_image(older)


def test_doctor_finds_no_fault_in_having_no_engine(project):
    (cache_folder("tools") / "apptainer").unlink()
    profile = json.loads(project.run("doctor", "--json").stdout)
    assert (profile["engine"], profile["has_sandbox"]) == (None, True)
    assert "no-engine" not in [finding["cause"] for finding in profile["findings"]]


def test_doctor_says_what_the_administrator_must_allow(project, tmp_path):
    refusal = "bwrap: setting up uid map: Permission denied"
    script = f'#!/bin/sh\n[ "$1" = --help ] && exec echo --overlay\necho "{refusal}" >&2\nexit 1\n'
    write_program(tmp_path / "bin", "bwrap", script)
    printed = project.run("doctor").stdout
    assert "cannot build with no engine" in printed
    assert "Ask the administrator" in printed
