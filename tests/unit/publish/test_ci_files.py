"""One set of CI files serves all the matrices of a repository."""

import os
import re

import pytest
import yaml

from imagebuild.model.errors import InputError
from imagebuild.model.progress import SILENT
from imagebuild.scaffold.ci import pipeline_files, served_by
from imagebuild.scaffold.ci_files import write_workflows
from tests.support.git import write_files
from tests.support.hosts import write_program
from tests.support.processes import output_of

CELL = "matrix: {framework: torch==2.8.0, cuda: 12.8, python: 3.12}\n"
SERVED = {"api/matrix.yaml": (), "worker/matrix.yaml": ("HF_TOKEN",), "serve.yaml": ()}
PUBLISH = ".github/workflows/publish-images.yml"


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGEBUILD_SOURCE", "ours")
    (tmp_path / ".git").mkdir()
    for path, secrets in SERVED.items():
        write_files(tmp_path, {path: CELL + (f"secrets: {list(secrets)}" if secrets else "")})
    return tmp_path


def init(root, matrix, service="github"):
    write_workflows(root / matrix, service, SILENT)


@pytest.mark.parametrize("service", ["github", "gitlab"])
def test_each_matrix_joins_the_files_and_edits_stay(root, service, monkeypatch):
    monkeypatch.chdir(root / "api")
    first, *others = SERVED
    init(root, first, service)
    for path in pipeline_files({first: ()}, "ours", service):
        edited = re.sub(r"\bours\b", "theirs", (root / path).read_text())
        (root / path).write_bytes(edited.replace("\n", "\r\n").encode())
    for matrix in others:
        init(root, matrix, service)
    for path, text in pipeline_files(SERVED, "theirs", service).items():
        assert (root / path).read_text() == text


def test_an_edit_in_the_way_changes_nothing(root):
    init(root, "api/matrix.yaml")
    (root / PUBLISH).write_text((root / PUBLISH).read_text().replace('"v[0-9]*"', '"r*"'))
    before = {path: path.read_text() for path in root.glob(".github/*/*")}
    with pytest.raises(InputError, match="has been changed"):
        init(root, "serve.yaml")
    assert {path: path.read_text() for path in before} == before


def test_a_later_secret_reaches_only_the_step_that_builds(root):
    init(root, "api/matrix.yaml")
    init(root, "serve.yaml")
    write_files(root, {"serve.yaml": f"{CELL}secrets: [HF_TOKEN]"})
    init(root, "serve.yaml")
    places = []
    for name, job in yaml.safe_load((root / PUBLISH).read_text())["jobs"].items():
        places += [(name, s["env"]["HF_TOKEN"]) for s in job["steps"] if "HF_TOKEN" in str(s)]
    assert places == [("build-serve", "${{ secrets.HF_TOKEN }}")]


def test_a_moved_matrix_keeps_its_place_and_none_moves_up_in_silence(root):
    for matrix in SERVED:
        init(root, matrix)
    (root / "api").rename(root / "web")
    with pytest.raises(InputError, match="is gone"):
        init(root, "serve.yaml")
    (root / "serve.yaml").unlink()
    init(root, "web/matrix.yaml")
    assert [*served_by((root / PUBLISH).read_text())] == ["web/matrix.yaml", "worker/matrix.yaml"]


def test_githubs_jobs_are_of_one_matrix_each_with_a_repository_of_its_own():
    repositories = {}
    for text in pipeline_files(SERVED | {"old/worker/matrix.yaml": ()}, "ours", "github").values():
        workflow = yaml.safe_load(text)
        for name, job in workflow["jobs"].items():
            if name in ("catalog", "pages"):
                continue
            [matrix] = set(re.findall(r"imagebuild \w+ -f (\S+)", yaml.dump(job, width=999)))
            place = (workflow["env"] | job.get("env", {}))["IMAGEBUILD_REPOSITORY"]
            assert repositories.setdefault(matrix, place) == place
    ends = [
        place.removeprefix("ghcr.io/${{ github.repository }}") for place in repositories.values()
    ]
    assert ends == ["", "/worker", "/serve", "/worker-2"]


def test_the_logins_of_private_indexes_go_in_a_private_file(tmp_path):
    workflow = yaml.safe_load(pipeline_files(SERVED, "ours", "github")[PUBLISH])
    [step] = [s for s in workflow["jobs"]["build"]["steps"] if "IMAGEBUILD_NETRC" in str(s)]
    env = os.environ | {"RUNNER_TEMP": str(tmp_path), "GITHUB_ENV": str(tmp_path / "env")}
    output_of("bash", "-ec", step["run"], env=env | {"LOGINS": ""})
    assert list(tmp_path.iterdir()) == []
    output_of("bash", "-ec", step["run"], env=env | {"LOGINS": "machine a password $x%s"})
    assert (tmp_path / "env").read_text() == f"NETRC={tmp_path}/netrc\n"
    assert (tmp_path / "netrc").read_text() == "machine a password $x%s\n"
    assert (tmp_path / "netrc").stat().st_mode & 0o077 == 0


def test_gitlabs_jobs_give_each_matrix_its_repository_and_its_release(tmp_path):
    def calls(job, **variables):
        lines = [*kinds[".imagebuild"]["before_script"][2:], *job["script"]]  # less pip's
        output_of("bash", "-ec", "\n".join(lines), cwd=tmp_path, env=env | variables)
        noted = (tmp_path / "calls").read_text().splitlines()
        (tmp_path / "calls").unlink()
        return [line for line in noted if " login " not in line]

    texts = pipeline_files(SERVED, "ours", "gitlab").values()
    pipeline, kinds = (yaml.load(text, yaml.BaseLoader) for text in texts)
    note = '#!/bin/sh\necho "$IMAGEBUILD_REPOSITORY" "$@" >> calls\n'
    env = write_program(tmp_path, "imagebuild", note)
    env |= {"CI_REGISTRY_IMAGE": "r", "TMPDIR": str(tmp_path)}
    worker = pipeline[".building-worker"]["variables"]

    assert calls(kinds[".build-amd64"], **worker, ENGINE="none", IMAGES="a") == [
        "r/worker build -f worker/matrix.yaml --engine none a"
    ]
    assert calls(pipeline["tag-worker"], **worker, CI_COMMIT_TAG="worker/v1.4.0") == [
        "r/worker push -f worker/matrix.yaml --release v1.4.0 --json"
    ]
    assert calls(pipeline["pages"], **pipeline["pages"]["variables"]) == [
        "r/serve catalog -f serve.yaml --output public/serve",
        "r/worker catalog -f worker/matrix.yaml --output public/worker",
        "r catalog -f api/matrix.yaml --output public",
    ]
    rule = pipeline[".publishing-worker"]["rules"][1]["if"].partition("=~ ")[2].strip("/")
    tags = ["v1.0.0", "worker/v1.0.0", "api/v1.0.0"]
    assert [tag for tag in tags if re.search(rule, tag)] == tags[:2]
