"""A project whose index holds wheels with real names, versions and pins, and no contents."""

import subprocess
import sys
from dataclasses import dataclass, field
from functools import cache

import pytest
from uv import find_uv_bin

from imagebuild.compat.cuda import toolkit
from imagebuild.fetch import conda
from imagebuild.lock.locking import current_lock, site_for, update_lock
from imagebuild.matrix.plan import load_plan
from imagebuild.model.errors import FailedError
from imagebuild.site.settings import load_site
from tests.support.git import write_files
from tests.support.index import Index, serve_index
from tests.support.wheels import make_wheel
from tests.support.workspace import Workspace

TOOLS = {"uv": "0.13.0", "py-rattler": "0.30.0", "pip": "25.0", "numpy": "2.2.0"}
BUILD_TOOLS = {"setuptools": "80.0", "wheel": "0.45", "packaging": "25.0", "ninja": "1.11"}
LIBRARIES = {
    "nvidia-cudnn-cu12": ("9.10.2.21", "9.12.0.46", "9.13.0.50"),
    "nvidia-nccl-cu12": ("2.27.3", "2.28.9"),
}
solve_for_real = conda.solve


@cache
def solve_once(specs, platform, glibc, *constraints):
    return solve_for_real(specs, platform, glibc, load_site(), constraints)


@dataclass
class Project:
    workspace: Workspace
    index: Index
    said: list = field(default_factory=list)

    @property
    def lock_file(self):
        return self.workspace / "matrix.lock"

    def write(self, matrix=None, **settings):
        self.workspace.write(matrix, **settings)
        return self

    def put(self, name, text):
        (self.workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (self.workspace / name).write_text(text)
        return self

    def require(self, text, axes=None, **packages):
        """Write a requirements file, and a matrix that names it."""
        packages = {"requirements": "requirements.txt", **packages}
        return self.put("requirements.txt", text).write(axes, packages=packages)

    def uv(self, *arguments, inside="."):
        """Run uv in the project, with the stand-in for PyPI as its default index."""
        options = ["--no-cache", "--no-python-downloads", "--python", sys.executable]
        command = [find_uv_bin(), *arguments, *options]
        # A file, since an index on the command line would outrank the project's default one.
        settings = self.index.folder.with_name("uv-settings")
        index = f"[[index]]\nurl = '{self.index.url}'\ndefault = true"
        write_files(settings, {"uv/uv.toml": index})
        environment = {"XDG_CONFIG_HOME": str(settings)}
        result = subprocess.run(
            command, cwd=self.workspace / inside, env=environment, capture_output=True, text=True
        )
        assert not result.returncode, result.stderr
        return result.stdout

    def has_said(self, text):
        return any(text in line for line in self.said)

    def refusal(self):
        with pytest.raises(FailedError) as caught:
            self.lock()
        return "\n".join(finding.message for finding in caught.value.findings)

    def publish(self, name, version, *requires, **options):
        return make_wheel(self.index.folder, name, version, requires=requires, **options)

    def torch_pins(self, cuda="12.8"):
        pins = {**toolkit(cuda).wheels, **{name: v[0] for name, v in LIBRARIES.items()}}
        return [f"{name}=={version}" for name, version in pins.items()]

    def lock(self, **options):
        plan = load_plan(self.workspace / "matrix.yaml")
        lock = update_lock(plan, site_for(plan), notify=self.said.append, **options)
        assert current_lock(plan) == lock
        return lock

    def image(self, **options):
        (image,) = self.lock(**options).images.values()
        return image

    def versions(self, image=None):
        return {file.name: file.version for file in (image or self.image()).wheels}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("project", "index"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(
        conda,
        "solve",
        lambda *question, **more: solve_once(*question[:3], *more.get("constraints", ())),
    )
    with serve_index(tmp_path / "index", pass_on=False) as index:
        monkeypatch.setenv("IMAGEBUILD_PYTHON_INDEX", index.url)
        monkeypatch.setenv("IMAGEBUILD_UPLOAD_TIMES", index.url)
        project = Project(Workspace(tmp_path / "project"), index).write()
        for wheels in (TOOLS, BUILD_TOOLS, *(toolkit(c).wheels for c in ("12.6", "12.8", "12.9"))):
            for name, version in wheels.items():
                project.publish(name, version)
        for name, versions in LIBRARIES.items():
            for version in versions:
                project.publish(name, version)
        project.publish("torch", "2.8.0", *project.torch_pins())
        project.publish("tensorflow", "2.20.0")
        project.publish("onnxruntime-gpu", "1.23.2")
        yield project


@pytest.fixture
def other(tmp_path):
    """A stand-in for an index that the user names."""
    (tmp_path / "other").mkdir()
    with serve_index(tmp_path / "other", pass_on=False) as index:
        yield index


@pytest.fixture
def vendor(tmp_path, monkeypatch):
    """A stand-in for the vendors' indexes: plain HTML with no hashes and no sizes."""
    (tmp_path / "vendor").mkdir()
    with serve_index(tmp_path / "vendor", pass_on=False, hashes=False) as index:
        sources = ("pytorch-cu126", "pytorch-cu129", "paddle-cu126", "onnxruntime-cu12")
        mirrors = ", ".join(f"{source}: '{index.url}'" for source in sources)
        (tmp_path / "settings.yaml").write_text(f"version: 1\nmirrors: {{vendors: {{{mirrors}}}}}")
        monkeypatch.setenv("IMAGEBUILD_SETTINGS", str(tmp_path / "settings.yaml"))
        yield index
