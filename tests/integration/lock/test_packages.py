import subprocess

import pytest

from imagebuild.lock.locking import current_lock
from imagebuild.matrix.plan import load_plan
from imagebuild.model.errors import FailedError
from tests.support.wheels import make_sdist

NEVER_RUN = {"setup.py": "raise SystemExit('setup.py was run')"}


def refusal(project, *pip, axes=None):
    with pytest.raises(FailedError) as caught:
        project.write(axes, packages={"pip": list(pip)}).lock()
    assert not project.lock_file.exists()
    (finding,) = caught.value.findings
    return f"{finding.cause}: {finding.message}"


def test_a_package_gives_way_to_the_framework(project):
    project.publish("torch", "2.9.0")
    project.publish("vllm", "1.0", "torch==2.8.0")
    project.publish("vllm", "2.0", "torch==2.9.0")
    said = refusal(project, "vllm>=2")
    assert said.startswith("package-conflict")
    assert "torch==2.9.0" in said
    assert project.write(packages={"pip": ["vllm"]}).versions()["vllm"] == "1.0"


def test_nothing_replaces_an_nvidia_library(project):
    said = refusal(project, "nvidia-cudnn-cu12==9.13.*", axes={"cudnn": "9.12"})
    assert "would replace the image's nvidia-cudnn-cu12 9.12.0.46" in said
    project.publish("greedy", "1.0", "nvidia-cublas-cu12>=12.9")
    said = refusal(project, "greedy", axes={"framework": "tensorflow==2.20.0"})
    assert "nvidia-cublas-cu12>=12.9" in said


@pytest.mark.parametrize("intruder", ["nvidia-nccl-cu13", "nvidia-cublas", "cupy-cuda11x"])
def test_another_cuda_is_traced_to_the_package_that_wants_it(project, intruder):
    project.publish(intruder, "1.0")
    project.publish("models", "1.0", intruder)
    project.publish("ocr", "1.0", "models")
    said = refusal(project, "ocr", axes={"framework": "onnxruntime==1.23.2"})
    assert said.startswith("cuda-mismatch")
    assert "comes through ocr > models" in said


def test_an_archive_is_compiled_where_every_wheel_needs_a_newer_python(project):
    make_sdist(project.index.folder, "speed", "1.0", NEVER_RUN)
    project.publish("speed", "2.0", requires_python=">=3.13")
    image = project.write(packages={"pip": ["speed"]}).image()
    assert [source.archive.filename for source in image.sources] == ["speed-1.0.tar.gz"]


def test_packages_with_only_a_source_archive_are_compiled(project):
    folder = project.index.folder
    project.publish("six", "1.0")
    project.publish("speed", "0.1")  # long ago, it had a wheel
    make_sdist(folder, "speed", "2.0", NEVER_RUN, ["six; extra == 'all'", "torch"])
    project.publish("config", "1.0", "antlr==4.9.*")
    make_sdist(folder, "antlr", "4.9.3", NEVER_RUN)
    project.publish("antlr", "4.13")
    image = project.write(packages={"pip": ["speed[all]", "config"]}).image()
    assert [(s.archive.filename, s.package.cuda) for s in image.sources] == [
        ("antlr-4.9.3.tar.gz", False),
        ("speed-2.0.tar.gz", False),
    ]
    assert project.versions(image).keys() & {"six", "speed", "antlr"} == {"six"}
    assert {"setuptools", "wheel", "ninja"} <= {f.name for f in image.sources[0].build_wheels}
    assert image.compiler == ()


def test_a_git_commit_is_built_against_the_images_framework_with_its_nvcc(project):
    project.publish("six", "1.0")
    project.publish("cython", "3.0")
    repository = project.workspace / "ops"
    repository.mkdir()
    (repository / "pyproject.toml").write_text(
        "[build-system]\nrequires = ['cython', 'torch==2.4.0']\n"
        "[project]\nname = 'ops'\nversion = '1.5'\ndependencies = ['six']\n"
    )

    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=repository, text=True)

    git("init", "--quiet")
    git("add", ".")
    git("commit", "--message", "First")
    source = {"name": "ops", "git": "./ops", "commit": git("rev-parse", "HEAD").strip()}
    (repository / "pyproject.toml").write_text("not committed")
    image = project.write(packages={"source": [source | {"env": {"A": "b"}}]}).image()
    (ops,) = image.sources
    assert (ops.version, ops.archive, ops.package.env) == ("1.5", None, (("A", "b"),))
    assert {file.name for file in ops.build_wheels} & {"cython", "torch"} == {"cython"}
    assert project.versions(image).keys() & {"six", "cython"} == {"six"}
    compiler = {file.name: file.version for file in image.compiler}
    assert compiler["cuda-nvcc-impl"].startswith("12.8.")
    assert not [name for name in compiler if name.startswith(("gcc", "gxx"))]

    with pytest.raises(FailedError) as caught:
        project.write(packages={"source": [source | {"commit": "1" * 40}]}).lock()
    assert "has no commit" in caught.value.findings[0].message


def test_a_folders_metadata_is_an_input_and_its_code_is_not(project):
    folder = project.workspace / "ops"
    folder.mkdir()
    (folder / "setup.py").write_text("setup(install_requires=find())")
    project.publish("user", "1.0", "ops")
    source = {"name": "ops", "path": "ops", "cuda": False}
    image = project.write(packages={"pip": ["user"], "source": [source]}).image()
    assert [source.package.path for source in image.sources] == ["ops"]
    assert any("ops computes its requirements" in line for line in project.said)

    plan = load_plan(project.workspace / "matrix.yaml")
    (folder / "kernel.cu").write_text("")
    current_lock(plan)
    (folder / "setup.py").write_text("setup(install_requires=['six'])")
    with pytest.raises(FailedError, match="stale"):
        current_lock(plan)
