"""Locking what real projects bring: pip's options, other sources, locks, and ways to steer."""

import hashlib
import json
import shutil
from itertools import product

import pytest

from imagebuild.lock.locking import UnlockedCellsError, current_lock
from imagebuild.matrix.plan import load_plan
from imagebuild.model.errors import FailedError, InputError
from tests.support.git import commit, git, pyproject
from tests.support.wheels import make_sdist, make_wheel

NEVER_RUN = {"setup.py": "raise SystemExit('setup.py was run')"}


def files(image):
    return {file.name: file for file in image.wheels}


def compiled(image):
    return {source.package.name: source for source in image.sources}


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def dated(project, day, *published):
    project.index.dates |= {path.name: day for path in published}


def test_pips_options_are_read_as_pip_reads_them(project):
    wheel = project.publish("six", "1.0")
    project.publish("six", "2.0")
    project.publish("idna", "1.0")
    project.publish("idna", "2.0")
    project.publish("speed", "1.0")
    make_sdist(project.index.folder, "speed", "1.0", NEVER_RUN)
    project.put("bounds.txt", "idna<2\nunused==1")
    image = project.require(
        "--extra-index-url https://download.pytorch.org/whl/cu128\n--no-binary=speed\n--pre\n"
        "-c bounds.txt\ntorch==2.8.0+cu128\nidna\nspeed\n"
        f"six==1.0 \\\n --hash=sha256:{digest(wheel)}"
    ).image()
    assert project.versions(image).items() >= {("six", "1.0"), ("idna", "1.0")}
    assert list(compiled(image)) == ["speed"]
    assert project.has_said("--pre has no effect")
    assert not project.has_said("matrix wins")


def test_the_frameworks_own_address_gives_way_to_the_axes_with_a_note(project):
    image = project.require("torch @ https://example.com/torch-2.1.0-py3-none-any.whl").image()
    assert (files(image)["torch"].version, files(image)["torch"].source) == ("2.8.0", "pypi")
    assert project.has_said("the axes choose the build of torch")


def test_a_file_with_another_hash_is_refused(project):
    project.publish("six", "1.0")
    assert "does not list" in project.require(f"six==1.0 --hash=sha256:{'0' * 64}").refusal()


def test_the_matrix_may_name_the_images_own_variant_and_no_other(project):
    assert project.write(packages={"pip": ["torch==2.8.0+cu128"]}).versions()["torch"] == "2.8.0"
    assert "would replace" in project.write(packages={"pip": ["torch==2.8.0+cu126"]}).refusal()


def test_only_the_lines_whose_marker_holds_apply(project):
    project.publish("numpy", "2.3.2")
    lines = ["numpy==2.2.6 ; python_version < '3.12'", "numpy==2.3.2 ; python_version >= '3.12'"]
    assert project.write(packages={"pip": lines}).versions()["numpy"] == "2.3.2"


def test_the_matrix_wins_over_a_frozen_stack_and_says_so(project):
    project.publish("triton", "3.4.0")
    project.publish("torch", "2.8.0", *project.torch_pins(), "triton==3.4.0")
    project.publish("torchvision", "0.23.0", "torch==2.8.0")
    frozen = "torch==2.3.1\ntorchvision==0.18.1\ntriton==2.3.1\nnvidia-cublas-cu11==11.10.3.66"
    versions = project.require(frozen).versions()
    assert (versions["torchvision"], versions["triton"]) == ("0.23.0", "3.4.0")
    assert "nvidia-cublas-cu11" not in versions
    assert project.has_said("torch 2.8.0 (not ==2.3.1)")


def test_a_uv_locks_versions_are_kept_and_follow_it(project):
    project.publish("six", "1.0")
    make_sdist(project.index.folder, "tiny", "1.0", NEVER_RUN)
    project.publish("models", "1.0", "six", "tiny")
    project.put("pyproject.toml", pyproject("app", "models", "torch"))
    project.uv("lock", "--upgrade")
    project.publish("six", "2.0")
    project.publish("tiny", "2.0")
    image = project.write(packages={"requirements": "uv.lock"}).image(upgrade=True)
    assert (files(image)["six"].version, compiled(image)["tiny"].version) == ("1.0", "1.0")
    project.uv("lock", "--upgrade")
    assert project.versions().items() >= {("six", "2.0"), ("tiny", "2.0")}


def test_a_locked_version_with_no_wheel_for_this_python_gives_way_with_a_warning(project):
    project.publish("fast", "1.0", tag="cp39-cp39-manylinux_2_17_x86_64")
    project.publish("fast", "2.0")
    project.put("pylock.toml", "lock-version='1.0'\n[[packages]]\nname='fast'\nversion='1.0'")
    assert project.write(packages={"requirements": "pylock.toml"}).versions()["fast"] == "2.0"
    assert project.has_said("fast 2.0 (not ==1.0)")


def test_a_branch_is_locked_to_its_commit_until_it_is_upgraded(project, tmp_path):
    project.publish("six", "1.0")
    repository = tmp_path / "tool"
    first = commit(repository, {"sub/pyproject.toml": pyproject("tool", "six")})
    line = f"git+{repository.as_uri()}@main#subdirectory=sub"
    image = project.require(line).image()
    assert (compiled(image)["tool"].package.commit, "six" in files(image)) == (first, True)
    second = commit(repository, {"new": ""})
    assert compiled(project.require(f"{line}\nsix").image())["tool"].package.commit == first
    assert compiled(project.image(upgrade_packages=["Tool"]))["tool"].package.commit == second
    git(repository, "tag", "--annotate", "--message", "One", "v1", first)
    for revision in ("v1", first[:7]):
        image = project.require(line.replace("@main", f"@{revision}")).image()
        assert compiled(image)["tool"].package.commit == first
    assert "no branch, tag or commit" in project.require(line.replace("main", "mian")).refusal()


def test_wheels_and_archives_by_address_or_path_are_pinned_by_hash(project, other, tmp_path):
    project.publish("six", "1.0")
    project.publish("attn", "9.0")
    remote = make_wheel(other.folder, "attn", "2.0+cu12", requires=["six"])
    archive = make_sdist(other.folder, "extra", "3.0", NEVER_RUN).rename(
        other.folder / "main.tar.gz"
    )
    local = make_wheel(project.workspace / "my wheels", "mine", "1.0")
    lines = [f"{other.root}/files/{name}" for name in (remote.name, archive.name)]
    image = project.require("\n".join([*lines, f"./my wheels/{local.name}"])).image()
    assert (files(image)["attn"].sha256, "six" in files(image)) == (digest(remote), True)
    assert compiled(image)["extra"].archive.sha256 == digest(archive)
    assert str(tmp_path) not in project.lock_file.read_text()

    moved = shutil.copytree(project.workspace, tmp_path / "moved")
    (there,) = current_lock(load_plan(moved / "matrix.yaml")).images.values()
    assert files(there)["mine"].address.startswith(moved.as_uri())
    make_wheel(local.parent, "mine", "1.0", {"mine.py": "changed = True"})
    assert files(project.image())["mine"].sha256 == digest(local)


def test_a_wheel_for_another_python_is_refused_with_the_remedy(project):
    wheel = make_wheel(project.workspace / "w", "attn", "1.0", tag="cp310-cp310-linux_x86_64")
    assert "not for Python 3.12" in project.require(f"w/{wheel.name}").refusal()


@pytest.mark.parametrize("page", ["", "index.html"])
def test_a_named_index_serves_only_the_packages_named_for_it(project, other, page):
    project.publish("six", "1.0")
    project.publish("engine", "9.0")
    for name, *requires in (("engine", "engine-libs", "six"), ("engine-libs",), ("six",)):
        make_wheel(other.folder, name, "2.0", requires=requires)
    index = {"name": "acme", "url": other.url + page, "packages": ["engine", "engine-libs"]}
    found = files(project.write(packages={"pip": ["engine"], "index": [index]}).image())
    source = "links-acme" if page else "index-acme"
    assert [found[name].source for name in ("engine", "engine-libs", "six")] == [
        source,
        source,
        "pypi",
    ]


def test_a_stub_is_refused_unless_an_index_has_the_real_wheels(project, other):
    stub = {"pyproject.toml": "[build-system]\nrequires = ['wheel-stub']"}
    make_sdist(project.index.folder, "engine-libs", "1.0", stub)
    project.publish("engine", "1.0", "engine-libs")
    assert "only a stub" in project.require("engine").refusal()
    make_wheel(other.folder, "engine-libs", "1.0")
    image = project.require(f"--extra-index-url {other.url}\nengine").image()
    assert (files(image)["engine-libs"].address, image.sources) == (other.url, ())


def test_an_index_in_pypis_place_serves_all_that_it_has_but_the_stack(project, other):
    project.publish("inner", "9.0")
    make_wheel(other.folder, "outer", "1.0", requires=["inner"])
    make_wheel(other.folder, "inner", "1.0")
    make_wheel(other.folder, "torch", "2.8.0")
    found = files(project.require(f"-i {other.url}\nouter\ntorch").image())
    assert (found["inner"].version, found["torch"].source) == ("1.0", "pypi")


def test_a_folder_of_wheels_is_an_index(project):
    wheel = make_wheel(project.workspace / "wheels", "mine", "1.0")
    assert files(project.require("-f wheels\nmine").image())["mine"].sha256 == digest(wheel)


def test_a_dependency_is_overridden_or_left_out(project):
    project.publish("six", "1.0")
    project.publish("six", "2.0")
    project.publish("old", "1.0", "six<2", "gone")
    steering = {"override_dependencies": ["six>=2"], "exclude_dependencies": ["gone"]}
    image = project.require("old", **steering).image()
    assert files(image)["six"].version == "2.0"
    assert (image.overrides, image.left_out) == (("six",), (("gone", ""),))


def test_a_date_holds_for_packages_and_not_for_the_stack(project):
    project.publish("six", "1.0")
    late = [project.publish("six", "2.0"), project.publish("torch", "2.8.0", *project.torch_pins())]
    dated(project, "2025-06-01", *late)
    assert project.require("six", exclude_newer="2025-05-31").versions()["six"] == "1.0"


def test_one_package_is_upgraded(project):
    for name in ("six", "idna"):
        project.publish(name, "1.0")
    project.require("six\nidna").lock()
    for name in ("six", "idna"):
        project.publish(name, "2.0")
    versions = project.versions(project.image(upgrade_packages=["six"]))
    assert (versions["six"], versions["idna"]) == ("2.0", "1.0")
    with pytest.raises(InputError, match="No image has the package sixx"):
        project.lock(upgrade_packages=["sixx"])


def test_a_source_package_gets_build_requirements_and_nvcc(project):
    project.publish("cython", "0.29")
    project.publish("setuptools", "82.0")
    script = "import pkg_resources\nfrom torch.utils.cpp_extension import CUDAExtension"
    make_sdist(project.index.folder, "attn", "1.0", {"setup.py": script})
    project.publish("nvidia-cuda-profiler-api-cu12", "12.8.90")
    image = project.require("attn", extra_build_dependencies={"attn": ["cython<3"]}).image()
    tools = {file.name: file.version for file in compiled(image)["attn"].build_wheels}
    assert (tools["cython"], tools["setuptools"]) == ("0.29", "80.0")
    assert compiled(image)["attn"].package.cuda
    assert "cuda-nvcc-impl" in {file.name for file in image.compiler}


@pytest.mark.parametrize("env", [{}, {"ATTN_FORCE_BUILD": "TRUE"}])
def test_a_build_that_would_download_a_ready_wheel_is_told_how_to_compile(project, env):
    script = 'import os, urllib.request\nFORCE = os.getenv("ATTN_FORCE_BUILD", "FALSE") == "TRUE"'
    make_sdist(project.index.folder, "attn", "1.0", {"setup.py": script})
    project.write(packages={"source": [{"name": "attn", "cuda": False, "env": env}]}).lock()
    assert project.has_said('`env: {ATTN_FORCE_BUILD: "TRUE"}`') == (not env)


def test_the_newest_release_is_taken_though_it_needs_another_source_archive(project):
    for minor in range(30):
        make_sdist(project.index.folder, "oss", f"2.{minor}", NEVER_RUN, ["crc"])
    make_sdist(project.index.folder, "crc", "1.0", NEVER_RUN)
    project.publish("config", "1.0")
    project.publish("config", "2.0", "crc")
    image = project.require("oss\nconfig").image()
    assert (compiled(image)["oss"].version, files(image)["config"].version) == ("2.29", "2.0")
    assert sum(line.startswith("Reading oss") for line in project.said) == 1


@pytest.mark.parametrize("has_relic", [False, True])
def test_a_package_for_other_releases_of_the_framework_says_which_it_needs(project, has_relic):
    for minor in range(1, 8):
        project.publish("serve", f"0.{minor}", f"torch==2.{minor}.0")
    make_sdist(project.index.folder, "serve", "0.0.1", NEVER_RUN)
    if has_relic:
        project.publish("serve", "0.0.2", "torch>=2")
    said = project.require("serve").refusal()
    assert "torch==2.7.0" in said
    assert len(said) < 500
    assert not project.has_said("Reading")


def test_a_package_is_not_held_back_for_the_sake_of_what_it_needs(project):
    project.publish("core", "1.0")
    project.publish("core", "2.0")
    project.publish("user", "1.0", "core")
    project.publish("user", "2.0", "core==1.0")
    versions = project.require("core\nuser").versions()
    assert (versions["core"], versions["user"]) == ("1.0", "2.0")


def test_a_package_that_the_axes_hold_gets_the_majors_that_it_names(project):
    for name, version in product(("models", "table"), ("1.0", "4.1", "4.2", "5.0")):
        project.publish(name, version)
    project.publish("serve", "1.0", "torch==2.8.0", "models>=4", "table>=1")
    versions = project.require("serve").versions()
    assert (versions["models"], versions["table"]) == ("4.2", "5.0")


@pytest.mark.parametrize("nccl", ["auto", "2.27.3"])
def test_a_second_framework_gets_the_libraries_that_it_pins(project, nccl):
    project.publish("nvidia-nccl-cu12", "2.27.3.post1")
    project.publish("pinning", "1.0", "nvidia-nccl-cu12==2.27.3", "nvidia-cuda-nvrtc-cu12==12.8.61")
    project.publish("nvidia-cuda-nvrtc-cu12", "12.8.61")
    image = project.require("pinning", {"framework": "tensorflow==2.20.0", "nccl": nccl}).image()
    assert files(image)["nvidia-nccl-cu12"].version == "2.27.3"


def test_a_cell_that_fails_keeps_no_other_from_locking_and_keeps_its_own_pins(project):
    project.publish("fast", "1.0", tag="cp312-cp312-manylinux_2_17_x86_64")
    project.write({"python": ["3.11", "3.12"]}).lock()
    before = json.loads(project.lock_file.read_text())["images"]
    with pytest.raises(UnlockedCellsError, match="11 cannot be locked") as caught:
        project.require("fast", {"python": ["3.11", "3.12"]}).lock()
    (image,) = caught.value.lock.images.values()
    assert "fast" in files(image)
    after = json.loads(project.lock_file.read_text())["images"]
    assert [after[id_] == before[id_] for id_ in sorted(after)] == [True, False]
    with pytest.raises(FailedError, match="11 has other inputs"):
        current_lock(load_plan(project.workspace / "matrix.yaml"))


def test_a_conda_environment_is_split_between_pypi_and_conda_forge(project):
    project.publish("six", "1.16.0")
    project.publish("idna", "1.0")
    project.publish("jq", "1.0")  # another project than the program
    entries = ["python=3.9", "pytorch::pytorch=2.5", "pytorch-cuda=12.4", "six=1.16=py_0", "jq"]
    entries += ["bioconda::no-such-aligner", {"pip": ["idna"]}]
    project.put("environment.yml", json.dumps({"dependencies": entries}))
    image = project.write(packages={"requirements": "environment.yml"}).image()
    assert files(image).keys() & {"six", "idna", "jq"} == {"six", "idna"}
    assert {file.name for file in image.python} & {"six", "jq"} == {"jq"}
    assert project.has_said("lacks no-such-aligner")


def test_a_build_sees_what_it_needs_of_the_image_and_no_more(project):
    for name in ("inner", "fast", "unrelated", "for-windows", "tool"):
        project.publish(name, "1.0")
    project.publish("base", "1.0", "inner", "fast; extra == 'x'", "for-windows; os_name == 'nt'")
    table = {"pyproject.toml": "[build-system]\nrequires = ['tool']"}
    make_sdist(project.index.folder, "ops", "1.0", table, ["base[x]"])
    image = project.require("ops\nunrelated\nfor-windows\ntool\nnumpy").image()
    sees = set(compiled(image)["ops"].sees)
    assert files(image).keys() - sees == {"unrelated", "for-windows"}
    assert sees <= files(image).keys()


def test_a_links_address_names_its_file(project, other):
    project.publish("ops", "2.1.0")
    wheel = make_wheel(other.folder, "ops", "2.1.0", {"ops.py": "compiled = True"})
    other.pages["/links.html"] = f'<a href="files/{wheel.name}">./{wheel.name}</a>'
    other.pages["/any.html"] = f'<a href="files/{wheel.name}">Download</a>'
    for page in other.pages:
        image = project.require(f"-f {other.root}{page}\nops").image(upgrade=True)
        assert files(image)["ops"].sha256 == digest(wheel)


def test_an_extra_that_a_package_lacks_is_named(project):
    project.publish("wheeled", "1.0", "numpy; extra == 'train'")
    make_sdist(project.index.folder, "archived", "1.0", NEVER_RUN, ["numpy; extra == 'train'"])
    project.put("own/pyproject.toml", pyproject("own", more="optional-dependencies.train = []"))
    project.require("wheeled[train]\narchived[train]\n./own[train]").lock()
    assert not project.has_said("has no extra")
    project.require("wheeled[trian]\narchived[trian]\n./own[trian]").lock()
    for name in ("wheeled 1.0", "archived 1.0", "own"):
        assert project.has_said(f"warning: {name} has no extra named trian")


def test_a_source_package_whose_backend_computes_its_needs_gets_a_warning(project):
    table = "build-system = {requires = [], build-backend = 'hatchling.build'}\n"
    project.put("own/pyproject.toml", f"{table}project = {{name='own', dynamic=['dependencies']}}")
    assert compiled(project.require("./own").image())["own"].sees is None
    assert project.has_said("warning: own computes its requirements")
