"""What imagebuild writes into a project's folder is no part of the project."""

import json
import shlex
import subprocess
import sys

import pytest

import imagebuild
from imagebuild.launchers import RUNTIMES, launcher_files
from imagebuild.launchers.launch import Launch
from imagebuild.oci.archive import archive_chunks
from imagebuild.publish.publisher import PushResult
from imagebuild.scaffold.ci import gitlab_jobs, plan_jobs
from tests.support.cli import COMMAND, ROOT
from tests.support.git import commit, git, write_files
from tests.support.hosts import OLD
from tests.support.small_image import small_image
from tests.support.trees import chosen
from tests.support.workspace import TORCH_ID, Workspace
from tests.unit.render.test_recipes import TORCH


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    commit(tmp_path / "project", {"a.py": "", "images.json": '{"images": [{"id": "cat"}]}'})
    return Workspace(tmp_path / "project").write().folder


OWN = {"a.py", "images.json", "matrix.yaml"}


def shell(folder, script):
    subprocess.run(["bash", "-ec", script], cwd=folder, check=True)


def test_a_file_that_a_command_printed_to_stays_out_until_it_is_replaced(folder):
    plan = f"{shlex.join(COMMAND)} plan"
    shell(folder, f"{{ {plan}; echo more; }} > plan.txt; echo mine > notes; {plan} >> notes")
    assert chosen(folder) == {*OWN, "notes"}
    write_files(folder, {"plan.txt": "My own plan"})
    assert "plan.txt" in chosen(folder)


@pytest.mark.parametrize("to", ["> out", "2> out >&2", "| tee out", "2>&1 | cat | tee -a out"])
def test_the_file_that_this_command_prints_to_stays_out(folder, to):
    script = (
        f"import sys, pathlib; sys.path.append({str(ROOT)!r});"
        "from tests.support.trees import chosen; print(*chosen(pathlib.Path()))"
    )
    shell(folder, f"{shlex.join([sys.executable, '-c', script])} {to}")
    assert set((folder / "out").read_text().split()) == OWN


def test_the_artifacts_of_another_job_stay_out_unless_git_tracks_them(folder):
    jobs = plan_jobs([TORCH], 2**40)
    documents = {
        "pushed.json": {"images": [PushResult(TORCH_ID, "acme/ml").as_json()]},
        "planned-jobs.yml": gitlab_jobs(jobs),
        "no-jobs.yml": gitlab_jobs([]),
        "jobs.json": {"include": [job.as_json() for job in jobs]},
    }
    write_files(folder, {name: json.dumps(each, indent=2) for name, each in documents.items()})
    assert chosen(folder) == OWN
    git(folder, "add", "jobs.json")
    assert chosen(folder) == {*OWN, "jobs.json"}


def test_launchers_and_the_files_of_another_matrix_stay_out(folder):
    for runtime in RUNTIMES:
        files = launcher_files(runtime, Launch("acme/ml:1", "job"))
        write_files(folder / runtime, {name: file.data.decode() for name, file in files.items()})
    others = {f"sub/dockerfiles/id/{name}": "" for name in (".rendered.json", "Dockerfile")}
    commit(folder, others | {"other.lock": (ROOT / "matrix.lock").read_text()})
    assert chosen(folder) == OWN
    assert chosen(folder, "compose") == {"compose.yaml"}


def test_a_catalogue_an_export_and_a_probe_stay_out(folder, no_registry):
    imagebuild.Project.load(folder / "matrix.yaml").catalog()
    imagebuild.write_probe(folder / "probe.py")
    (folder / "image.tar").write_bytes(b"".join(archive_chunks(small_image(OLD), None)))
    assert (folder / "catalog/index.html").exists()
    assert chosen(folder) == OWN
