"""What packages need without declaring it comes by itself, with made-up wheels of real names."""

import json

import pytest

from imagebuild import Project
from imagebuild.lock.locking import current_lock
from imagebuild.matrix.plan import load_plan
from imagebuild.model.errors import FailedError
from imagebuild.render.recipes import recipes_for
from tests.support.wheels import make_sdist

LINUX = "py3-none-manylinux_2_28_x86_64"
IMPORTS_IT = {"old/__init__.py": "import pkg_resources"}


def wanting(project, *pip, axes=None, **packages):
    return project.write(axes, packages={"pip": list(pip), **packages})


def needs(image):
    return [(need.needed_by, need.package) for need in image.needs]


def why(project, name):
    (reasons,) = Project.load(project.workspace / "matrix.yaml").why(name).values()
    return reasons


def dockerfile(project):
    (recipe,) = recipes_for(load_plan(project.workspace / "matrix.yaml"), project.lock())
    return recipe.context["Dockerfile"].data.decode()


def forget_needs(project):
    """Make the lock what an earlier release would have written."""
    document = json.loads(project.lock_file.read_text())
    for image in document["images"].values():
        del image["needs"]
    project.lock_file.write_text(json.dumps(document))


def check(project):
    return current_lock(load_plan(project.workspace / "matrix.yaml"))


def test_programs_and_libraries_come_with_their_reasons(project):
    project.publish("pydub", "1.0")
    project.publish("player", "1.0", "pydub")
    project.publish("sounddevice", "1.0")
    project.publish("soundfile", "1.0", tag=LINUX)  # it holds its library
    image = wanting(project, "player", "sounddevice", "soundfile").image()
    assert needs(image) == [("pydub", "ffmpeg"), ("sounddevice", "libportaudio2")]
    assert why(project, "ffmpeg")[0].startswith("pydub runs the program ffmpeg.")
    assert project.has_said("ffmpeg is installed for pydub.")
    assert "install-apt.sh ffmpeg libportaudio2" in dockerfile(project)
    assert "# sounddevice loads libportaudio.so.2." in dockerfile(project)

    image = wanting(project, "player", "sounddevice", exclude_dependencies=["ffmpeg"]).image()
    assert needs(image) == [("sounddevice", "libportaudio2")]


def test_an_earlier_lock_is_stale_only_if_its_image_lacks_the_need(project):
    project.publish("pydub", "1.0")
    project.publish("sounddevice", "1.0")
    wanting(project, "pydub", "sounddevice").lock()
    forget_needs(project)
    with pytest.raises(FailedError, match="lacks ffmpeg, which pydub needs; lacks libportaudio"):
        check(project)
    packages = {"pip": ["pydub", "sounddevice"], "apt": ["portaudio19-dev"]}
    assert check(project.write(packages=packages, steps=["cp /opt/ffmpeg /usr/bin"])).images


def test_an_earlier_lock_keeps_its_pins_where_the_need_is_no_fault(project):
    project.publish("setuptools", "82.0")
    project.publish("tensorboard", "2.20.0", "setuptools", files=IMPORTS_IT)
    project.publish("tensorflow", "2.20.0", "tensorboard")
    axes = {"framework": "tensorflow==2.20.0"}
    wanting(project, "setuptools==82.0", axes=axes).lock()
    forget_needs(project)
    assert project.versions(wanting(project, "wheel", axes=axes).image())["setuptools"] == "82.0"
    assert project.versions(project.image(upgrade=True))["setuptools"] == "80.0"


@pytest.mark.parametrize("declared", [(), ("setuptools",)])
def test_a_wheel_that_imports_pkg_resources_gets_a_setuptools_that_has_it(project, declared):
    project.publish("setuptools", "82.0")
    project.publish("new", "1.0", "setuptools")
    project.publish("old", "1.0", *declared, files=IMPORTS_IT)
    assert project.versions(wanting(project, "new").image())["setuptools"] == "82.0"
    assert project.versions(wanting(project, "old").image())["setuptools"] == "80.0"
    assert "old needs setuptools<82 without saying so." in why(project, "setuptools")
    assert project.has_said("old needs setuptools<82 without saying so. 80.0 is used.")
    assert "# old needs setuptools<82 without saying so." in dockerfile(project)


def test_an_old_gradio_gets_the_starlette_that_can_serve_its_pages(project):
    for version in ("0.52.1", "1.7.0"):
        project.publish("starlette", version)
    project.publish("gradio", "4.44.1", "starlette")
    assert wanting(project, "gradio").versions()["starlette"] == "0.52.1"


def test_a_source_archive_is_read_too(project):
    make_sdist(project.index.folder, "old", "1.0", {"setup.py": "", **IMPORTS_IT})
    assert needs(wanting(project, "old").image()) == [("old", "setuptools")]


def test_a_need_moves_no_other_package_and_no_pin(project):
    project.publish("setuptools", "82.0")
    project.publish("old", "1.0", files=IMPORTS_IT)
    project.publish("new", "1.0")
    project.publish("new", "2.0", "setuptools>=82")
    for other in ("new", "setuptools==82.0"):
        project.said.clear()
        image = wanting(project, "old", other).image()
        assert (needs(image), project.versions(image)["setuptools"]) == ([("old", "")], "82.0")
        assert project.has_said("old needs setuptools<82 without saying so. No such release fits")


def test_an_edit_that_imports_pkg_resources_makes_the_lock_stale(project):
    project.put("app.py", "import os").write(project={"path": ".", "install": False})
    assert "setuptools" not in project.versions()
    project.put("app.py", "import pkg_resources")
    with pytest.raises(FailedError, match="lacks setuptools<82, which the project needs"):
        check(project)
    assert project.versions()["setuptools"] == "80.0"


def test_the_program_that_the_project_runs_comes_too(project):
    project.put("app.py", "run(['ffprobe', '-i'])").write(project={"path": ".", "install": False})
    assert needs(project.image()) == [("", "ffmpeg")]
    assert why(project, "ffmpeg")[0].startswith("The project's code runs the program ffprobe.")


def test_torchaudio_gets_the_torchcodec_of_its_torch(project):
    project.publish("torch", "2.9.1", *project.torch_pins())
    project.publish("torchaudio", "2.9.1", "torch==2.9.1", tag=LINUX)
    for version in ("0.7.0", "0.9.1", "0.10.0"):
        project.publish("torchcodec", version, tag=LINUX)
    axes = {"framework": "torch==2.9.1"}
    assert (
        project.versions(wanting(project, "torchaudio", axes=axes).image())["torchcodec"] == "0.9.1"
    )
    image = wanting(project, "torchaudio", axes=axes, exclude_dependencies=["torchcodec"]).image()
    assert "torchcodec" not in project.versions(image)


def test_a_compile_gets_its_headers_and_the_image_only_the_library(project):
    make_sdist(project.index.folder, "pyaudio", "1.0", {"setup.py": ""})
    image = wanting(project, "pyaudio").image()
    assert [need.package for need in image.build_needs("pyaudio")] == ["portaudio19-dev"]
    assert [need.package for need in image.system_needs] == ["libportaudio2"]
    assert "install-apt.sh portaudio19-dev" in dockerfile(project)
    project.publish("pyaudio", "2.0", tag=LINUX)
    assert wanting(project, "pyaudio>=2").image().needs == ()


def test_a_compile_gets_the_programs_that_its_script_runs_and_does_not_require(project):
    script = "run(['cmake', '-B', 'out'])\nsystem('swig -python a.i')\nprint('make sure')"
    make_sdist(project.index.folder, "native", "1.0", {"setup.py": script})
    image = wanting(project, "native").image()
    assert [need.package for need in image.build_needs("native")] == ["cmake", "make", "swig"]
    assert image.system_needs == ()

    project.publish("swig", "4.0")
    files = {"setup.py": script, "pyproject.toml": "[build-system]\nrequires = ['swig']"}
    make_sdist(project.index.folder, "native", "2.0", files)
    image = wanting(project, "native>=2").image()
    assert [need.package for need in image.build_needs("native")] == ["cmake", "make"]


def test_a_framework_that_comes_as_a_package_gets_a_warning_that_names_the_axis(project):
    project.publish("jax", "0.6.2")
    project.publish("flax", "1.0", "jax")
    wanting(project, "flax", axes={"framework": "none"}).lock()
    assert project.has_said("Write `framework: jax==0.6.2`")
