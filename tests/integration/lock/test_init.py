"""`init` works out a project's axes. The index holds made-up wheels of real names."""

import pytest

import imagebuild
from imagebuild.compat.builds import releases
from imagebuild.model.errors import FailedError, InputError
from tests.support.git import pyproject
from tests.support.wheels import make_wheel

CU126 = "https://download.pytorch.org/whl/cu126"


@pytest.fixture
def init(project):
    project.publish("torch", "2.7.1")
    project.publish("torch", "2.0.1")
    project.publish("torch", "2.14.1")
    project.publish("jax", "0.7.2")
    project.publish("six", "1.0")
    file = project.workspace / "matrix.yaml"

    def init(files=None, **options):
        file.unlink(missing_ok=True)
        for name, text in (files or {}).items():
            project.put(name, text)
        imagebuild.Project.init(file, **options)
        (image,) = imagebuild.Project.load(file).plan().images
        return image.cell

    return init


@pytest.mark.parametrize(
    ("name", "text", "id_"),
    [
        ("requirements.txt", "torch==2.7.1", "torch2.7.1-cuda12.6-py3.12"),
        ("requirements.txt", "torch==2.8.0+cu126", "torch2.8.0-cuda12.6-py3.12"),
        ("requirements.txt", f"-i {CU126}\ntorch==2.8.0", "torch2.8.0-cuda12.6-py3.12"),
        ("requirements.txt", "torch==2.0.1", "torch2.0.1-cuda11.7-py3.11"),
        ("requirements.txt", "torch", "torch2.8.0-cuda12.8-py3.12"),
        ("requirements.txt", "jax[cuda12]==0.7.2\ntorch", "jax0.7.2-cuda12.9-py3.12"),
        ("requirements.txt", "torchaudio\nsix>=99", "torch2.10.0-cuda12.8-py3.12"),
        ("requirements.txt", "six", "cuda12.9-py3.12"),
        (
            "environment.yml",
            "dependencies: [python=3.10, pytorch>=1.13, pytorch-cuda=11.7]",
            "torch2.0.1-cuda11.7-py3.10",
        ),
        (
            "pyproject.toml",
            pyproject(
                "app", more="requires-python='<3.12'\noptional-dependencies.gpu=['torch==2.8']"
            ),
            "torch2.8.0-cuda12.8-py3.11",
        ),
    ],
)
def test_the_axes_come_from_the_projects_file(init, name, text, id_):
    cell = init({name: text})
    assert (cell.id, cell.project.path) == (id_, ".")


@pytest.mark.parametrize(
    ("line", "version"),
    [
        ("jax==0.4.13", "0.4.25"),
        ("jax==0.4.32", "0.4.33"),
        ("jax<0.4.20", "0.4.25"),
        ("torch==1.12.*", "1.13.1"),
        ("torch>=99", [*releases("torch")][-1]),
    ],
)
def test_a_release_that_no_image_can_have_gives_way_to_the_nearest(init, line, version):
    assert init({"requirements.txt": line}).version == version


def test_a_package_brings_the_release_that_it_pins_unless_the_hardware_cannot_run_it(init, project):
    project.publish("serve", "1.0", "torch==2.7.1")
    project.publish("serve", "2.0", "torch==2.14.1")
    cell = init(packages=["serve"])
    assert (cell.id, cell.content.pip, cell.project) == (
        "torch2.14.1-cuda13.0-py3.12",
        ("serve",),
        None,
    )
    cell = init(packages=["serve"], gpus=["a100"], driver="550")
    assert (cell.id, cell.targets.gpus) == ("torch2.7.1-cuda12.6-py3.12", ("A100",))
    with pytest.raises(FailedError, match="No release of PyTorch"):
        init(packages=["torch==2.0.1"], gpus=["B200"])


def test_a_forward_compatibility_driver_is_the_last_resort(init):
    hardware = {"gpus": ["H800"], "driver": "535"}
    assert init(packages=["torch==2.14.1"], **hardware).cuda == "12.6"


def test_a_package_that_another_holds_back_is_no_reason_for_a_later_cuda(init, project):
    project.publish("ui", "1.0")
    project.publish("ui", "2.0", "torch<2.14", "validator<2")
    project.publish("validator", "1.0")
    project.publish("validator", "2.0")
    assert init({"requirements.txt": "torch\nui\nvalidator"}).id == "torch2.8.0-cuda12.8-py3.12"


def test_the_python_is_one_that_the_pins_have_wheels_for(init, project):
    project.publish("fast", "1.0", tag="cp310-cp310-manylinux_2_17_x86_64")
    assert init({"requirements.txt": "torch==2.8.0\nfast==1.0"}).python == "3.10"
    assert "fast have no wheels for Python 3.12" in (project.workspace / "matrix.yaml").read_text()


def test_an_old_project_is_resolved_as_of_its_own_time(init, project):
    project.index.dates |= {"torch-2.0.1-py3-none-any.whl": "2023-05-08"}
    cell = init({"requirements.txt": "torch==2.0.1\nsix"})
    assert cell.content.dependencies.exclude_newer == ("2023-11-04T23:59:59Z",)


def test_one_file_is_taken_without_the_code(init, project):
    cell = init({"a b/gpu.txt": "torch==2.7.1"}, from_file=project.workspace / "a b/gpu.txt")
    assert (cell.version, cell.project) == ("2.7.1", None)
    with pytest.raises(InputError, match="there is no file"):
        init(from_file=project.workspace / "missing.txt")


def test_with_no_index_the_files_alone_decide(init, project):
    project.index.password = "unknown to the client"
    assert init({"requirements.txt": "torch==2.7.1"}).id == "torch2.7.1-cuda12.6-py3.12"


def test_of_conflicting_extras_the_chosen_one_names_the_cuda(init, project, other):
    labels = ("cpu", "cu126", "cu128")
    table = "".join(f"optional-dependencies.{label} = ['torch']\n" for label in labels)
    table += f"[tool.uv]\nconflicts = [[{', '.join(f'{{extra = {e!r}}}' for e in labels)}]]\n"
    for label in labels:
        wheel = make_wheel(other.folder, "torch", f"2.8.0+{label}")
        other.pages[f"/{label}/torch/"] = f'<a href="/files/{wheel.name}">{wheel.name}</a>'
        table += f"[[tool.uv.sources.torch]]\nindex = '{label}'\nextra = '{label}'\n"
        table += f"[[tool.uv.index]]\nname = '{label}'\nurl = '{other.root}/{label}'\n"
        table += "explicit = true\n"
    project.put("pyproject.toml", pyproject("app", more=table)).uv("lock")
    assert init().id == "torch2.8.0-cuda12.8-py3.12"
    assert "extras: [cu128]" in (project.workspace / "matrix.yaml").read_text()
