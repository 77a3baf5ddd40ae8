"""The workflow's own steps, against a registry with a password.

Builds are slow, so the tests share one published matrix, and leave its first image as it is.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from imagebuild.model.report import Check, Report, Status
from imagebuild.oci.evidence import (
    REPORT_TYPE,
    SBOM_TYPE,
    attach,
    read_attachment,
    read_report,
)
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.scaffold.ci import workflow_files
from imagebuild.site.settings import Site
from tests.support.cli import ROOT, imagebuild
from tests.support.gateway import gateway
from tests.support.processes import output_of
from tests.support.registry import PASSWORD, USER, docker_login, running_registry
from tests.support.registry_profiles import PROFILES
from tests.support.stored import stored
from tests.support.workspace import TORCH, TORCH_ID, Workspace

pytestmark = pytest.mark.extended

WORKFLOW = yaml.safe_load((ROOT / ".github/workflows/publish-images.yml").read_text())
SECRETS = {"IMAGEBUILD_REGISTRY_USER": USER, "IMAGEBUILD_REGISTRY_PASSWORD": PASSWORD}
OTHER_ID = f"{TORCH_ID}-other"


class Project:
    def __init__(self, folder, server, front, site_env):
        self.server, self.front = server, front
        self.repository = f"{front.host}/acme/ml"
        self.temp = folder / "temp"
        self.login = docker_login(self.temp, front.host, PASSWORD)
        env = {**site_env, **self.login, "IMAGEBUILD_REPOSITORY": f"{front.host}/Acme/ML"}
        self.workspace = Workspace(folder, env)
        self.run = self.workspace.run
        self.registry = Registry(Reference.parse(self.repository), Site())

    def commit(self, **other):
        self.workspace.write(include=[TORCH | {"name": "other"} | other])
        self.run("render")

    def job(self, name, **variables):
        """Run a job's imagebuild steps, with these in place of GitHub's expressions."""
        env = {
            **os.environ,
            **self.workspace.env,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "GITHUB_OUTPUT": str(self.temp / "output"),
            "GITHUB_ENV": str(self.temp / "env"),
            "RUNNER_TEMP": str(self.temp),
            "DOCKER_CONFIG": str(self.temp / "docker"),  # as the step that logs in asks
        }
        variables |= {"GITHUB_TOKEN": "", **SECRETS}
        for step in WORKFLOW["jobs"][name]["steps"]:
            if "imagebuild " in step.get("run", ""):
                own = {variable: variables[variable] for variable in step.get("env", ())}
                command = ["bash", "-e", "-c", step["run"]]
                options = {"capture_output": True, "text": True}
                done = subprocess.run(command, cwd=self.workspace, env=env | own, **options)
                assert done.returncode == 0, done.stdout + done.stderr
                assert PASSWORD not in done.stdout + done.stderr

    def planned_jobs(self):
        self.job("plan", CHANGED="yes", DISK="13g")
        output = (self.temp / "output").read_text().splitlines()[-1]
        return [job["images"] for job in json.loads(output.removeprefix("jobs="))["include"]]

    def tags(self):
        return {tag: self.registry.digest(tag) for tag in self.registry.tags()}

    def public_tags(self):
        return {tag: digest for tag, digest in self.tags().items() if tag.startswith("torch")}


@pytest.fixture(scope="module")
def project(tmp_path_factory, site_env, engine):
    with running_registry(password=True) as server, gateway(server) as front:
        project = Project(tmp_path_factory.mktemp("pipeline"), server, front, site_env)
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("DOCKER_CONFIG", project.login["DOCKER_CONFIG"])
                project.commit()
                [images] = project.planned_jobs()
                project.job(
                    "build", IMAGES=images, FREE="", REFRESH="", ENGINE="docker", AS_ROOT=""
                )
                project.tested = engine.image(f"{project.workspace.repository}:{TORCH_ID}")
                project.workspace.remove_images(engine)  # the next job has another runner
                project.held = project.tags()
                project.without_gpu = project.run("push", "--require-gpu", status=None)
                project.held_after_refusal = project.tags()
                project.job("tag", RELEASE="v1.4.0", GPU="")
                yield project
        finally:
            project.workspace.remove_images(engine)
            Workspace(Path(), repository=project.repository).remove_images(engine)


def test_tags_wait_for_the_last_job_and_for_the_gpu_tier(project):
    assert f"candidate-{TORCH_ID}" in project.held
    assert not any(tag.startswith("torch") for tag in project.held)
    assert project.without_gpu.returncode == 1
    assert "has not passed the GPU tier" in project.without_gpu.stderr
    assert project.held_after_refusal == project.held


def test_the_tested_image_is_published_with_its_tags_and_evidence(project):
    image = project.registry.read_image(TORCH_ID)
    tags = {tag for tag, digest in project.public_tags().items() if digest == image.digest}
    [full] = tags - {TORCH_ID + suffix for suffix in ("", "-1.4.0", "-1.4", "-1")}
    assert len(tags) == 5
    assert full.startswith("torch2.8.0-cuda12.8.1-cudnn9.10.2.21-nccl2.27.3-py3.12.")
    assert image.labels == project.tested.labels
    assert {"org.opencontainers.image.created", "org.opencontainers.image.title"} < set(
        image.labels
    )
    report = read_report(project.registry, image.digest)
    assert (report.image, report.passed, report.tiers_passed) == (
        project.tested.id,
        True,
        ("static",),
    )
    sbom = json.loads(read_attachment(project.registry, image.digest, SBOM_TYPE))
    listed = {component["bom-ref"].partition("@")[0] for component in sbom["components"]}
    assert {"pkg:pypi/torch", "pkg:conda/python", "pkg:deb/debian/libc6"} < listed


@pytest.mark.slow
def test_the_catalogues_command_pulls_and_runs_an_image_with_no_matrix(project, engine, tmp_path):
    catalog = json.loads((project.temp / "catalog/catalog.json").read_text())
    assert [image["id"] for image in catalog["images"]] == [TORCH_ID, OTHER_ID]
    image = catalog["images"][0]
    assert (image["tiers"], image["digest"]) == (["static"], project.registry.digest(TORCH_ID))
    assert engine.find_image(project.tested.id) is None
    _, *arguments = image["commands"]["run"].split()
    program = ["python", "-c", "import torch; print(torch.__version__)"]
    ran = imagebuild(*arguments, "--", *program, cwd=tmp_path, env=project.login)
    assert ran.stdout.startswith("2.8.0")
    assert engine.image(image["reference"]).labels == project.tested.labels


def test_a_second_run_builds_and_uploads_nothing(project):
    project.commit()
    project.front.seen.clear()
    assert project.planned_jobs() == []
    results = project.workspace.build("--push")
    assert [result["status"] for result in results.values()] == ["unchanged"] * 2
    project.job("tag", RELEASE="v1.4.0", GPU="")
    assert {method for method, _, _ in project.front.seen} == {"GET", "HEAD"}


@pytest.mark.slow
def test_an_image_without_a_pass_is_pulled_and_verified_before_it_gets_more_tags(project):
    image = project.registry.read_image(TORCH_ID)
    failure = Report("", (Check("earlier", Status.FAILED, ""),))
    attach(project.registry, image.manifest, {REPORT_TYPE: json.dumps(failure.as_json()).encode()})
    project.run("push", TORCH_ID, "--release", "2.0.0")
    assert read_report(project.registry, image.digest).passed
    assert project.registry.digest(f"{TORCH_ID}-2") == image.digest


def test_a_failed_verification_moves_no_tag(project, engine):
    before = project.tags()
    project.commit(tests=["false"])
    results = project.workspace.build("--push", status=1)
    engine.remove_image(results[OTHER_ID]["image"])
    assert [result["status"] for result in results.values()] == ["unchanged", "failed"]
    assert "is not built" in project.run("push", OTHER_ID, status=1).stderr
    assert project.tags() == before


@pytest.mark.slow
def test_a_changed_cell_is_rebuilt_alone_and_faults_move_no_tag(project, tmp_path):
    before = project.tags()
    project.commit(runtime={"shm_size": "2g"})
    [changed] = json.loads(project.run("plan", "--changed", "--json").stdout)["images"]
    assert (changed["id"], changed["reasons"]) == (OTHER_ID, ["the runtime needs changed"])
    assert project.planned_jobs() == [OTHER_ID]
    project.workspace.build(OTHER_ID)

    wrong = docker_login(tmp_path, project.front.host, "not-the-password")
    refusal = project.run("push", env=wrong, status=3).stderr
    assert "docker login" in refusal
    assert "not-the-password" not in refusal
    assert project.tags() == before

    def kill_at_the_second_blob(method, path):
        if method == "PUT" and next(uploads, "later") == "second":
            project.server.kill()

    uploads = iter(["first", "second"])
    project.front.intercept = kill_at_the_second_blob
    assert "stopped answering" in project.run("push", status=3).stderr
    project.server.revive()
    assert project.tags() == before

    assert "other content" in project.run("push", "--release", "1.4.0", status=1).stderr
    assert project.public_tags().items() < before.items()

    same, pushed = json.loads(project.run("push", "--json").stdout)["images"]
    assert (same["status"], pushed["status"]) == ("unchanged", "pushed")
    assert pushed["uploaded"] == 0  # the refused run had sent all the rest
    moved = {tag for tag, digest in project.public_tags().items() if digest != before[tag]}
    assert moved == set(pushed["tags"]) > {OTHER_ID}


@pytest.mark.slow
def test_gitlabs_jobs_publish_too(project, built_workspace, tmp_path):
    def job(definition, **variables):
        lines = [*kinds[".imagebuild"]["before_script"][2:], *definition["script"]]  # less pip's
        output_of("bash", "-ec", "\n".join(lines), cwd=tmp_path, env=env | variables)

    texts = workflow_files("matrix.yaml", None, "gitlab").values()
    pipeline, kinds = (yaml.load(text, yaml.BaseLoader) for text in texts)
    shutil.copytree(built_workspace, tmp_path, dirs_exist_ok=True)
    with gateway(project.server, rules=PROFILES["gitlab"]["rules"]) as front:
        env = os.environ | built_workspace.env
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
        env |= {"CI_REGISTRY": front.host, "CI_REGISTRY_IMAGE": f"{front.host}/Group/Project"}
        env |= {
            "CI_REGISTRY_USER": USER,
            "CI_REGISTRY_PASSWORD": PASSWORD,
            "TMPDIR": str(project.temp),
        }
        job(pipeline["plan"], IMAGEBUILD_DISK="20g")
        planned = json.loads((tmp_path / "planned-jobs.yml").read_text())[f"build {TORCH_ID}"]
        job(kinds[planned["extends"]], PUBLISH="yes", **planned["variables"])
        assert stored().remove(f"{built_workspace.repository}:{TORCH_ID}"), "an engine built it"
        job(pipeline["tag"], CI_COMMIT_TAG="v1.4.0")
    [pushed] = json.loads((tmp_path / "pushed.json").read_text())["images"]
    assert f"{TORCH_ID}-1.4.0" in pushed["moved"]
    assert pushed["digest"] in (tmp_path / "public/catalog.json").read_text()
