"""A matrix from its file to the registry, through the Python API alone."""

import pytest

import imagebuild
from tests.support.registry import running_registry
from tests.support.workspace import TORCH_ID


class Recorder(imagebuild.Reporter):
    def __init__(self):
        self.steps = []

    def step(self, image, name):
        self.steps.append((image, name))


def test_each_step_returns_its_result_and_prints_nothing(workspace, engine, monkeypatch, capfd):
    for name, value in workspace.env.items():
        monkeypatch.setenv(name, value)
    with running_registry() as registry:
        workspace.repository = f"{registry.host}/api"
        file, reporter = workspace.write() / "matrix.yaml", Recorder()
        capfd.readouterr()
        project = imagebuild.Project.load(file, reporter=reporter)
        with pytest.raises(imagebuild.ImagebuildError, match="does not exist"):
            project.lock(check=True)
        assert project.lock().images[TORCH_ID].stack.cudnn == "9.10.2.21"
        assert workspace / "dockerfiles" / TORCH_ID / "Dockerfile" in project.render()
        assert project.render(check=True) == []
        assert project.changes() == {TORCH_ID: ("new",)}

        [built] = project.build("torch*")
        assert (built.id, built.error, built.report.passed) == (TORCH_ID, None, True)
        assert reporter.steps[-1] == (TORCH_ID, "verify")
        assert not imagebuild.verify(TORCH_ID, gpus=["P100"], file=file).passed

        [pushed] = project.push()
        assert TORCH_ID in pushed.published.moved
        assert [each["digest"] for each in project.catalog()["images"]] == [pushed.published.digest]
        assert built.reference in imagebuild.clean(TORCH_ID, dry_run=True, file=file)
        assert capfd.readouterr() == ("", "")
