"""What makes a lock stale: an edit that matters, or a fault. An upgrade alone does not."""

import copy
import subprocess
import sys
from dataclasses import replace

import pytest
from packaging.requirements import Requirement

from imagebuild import addons
from imagebuild.compat import builds, datafiles
from imagebuild.compat.bases import header_wheels
from imagebuild.compat.judge import judge
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.lock.staleness import find_faults, stale_cells
from imagebuild.matrix.plan import Plan
from imagebuild.model.cell import Cell, Content, SourcePackage, Targets
from imagebuild.model.finding import Cause
from imagebuild.model.locked import Lock, LockedFile, LockedImage, LockedSource
from imagebuild.model.stack import GpuCode, Stack
from imagebuild.resolve import image as locking_one
from imagebuild.resolve.checksums import compiler_specs, inputs_of
from tests.support.cli import ROOT

V100, A100 = Targets(("V100",)), Targets(("A100",))
TORCH = Cell("torch", "2.8.0", "12.8", "3.12")
OLD_TORCH = Cell("torch", "2.4.1", "12.1", "3.12")
ONNX = Cell("onnxruntime", "1.23.2", "12.8", "3.12")
JAX = Cell("jax", "0.11.0", "13.0", "3.13")
TENSORFLOW = Cell("tensorflow", "2.20.0", "12.8", "3.12")
NEWER = replace(TORCH, version="2.99.0")
CELLS = {
    "torch": TORCH,
    "old torch": OLD_TORCH,
    "onnx": replace(ONNX, targets=Targets(("T4",))),
    "onnx on a V100": replace(ONNX, targets=V100),
    "jax": JAX,
    "devel": replace(TORCH, shared_addons=("devel", "jupyter", "spark")),
    "newer": replace(NEWER, targets=A100),
}


def wheel(name, version):
    return LockedFile(name, version, f"{name}-{version}-py3-none-manylinux_2_28_x86_64.whl", "", 1)


def image_of(cell):
    """Make up the image that `lock` would write today."""
    judgement = judge(cell)
    build = judgement.build or replace(
        judge(TORCH).build, version=cell.version, gpu_code=GpuCode(), wheel_version=cell.version
    )
    content, cudnn = addons.content_of(cell), judgement.cudnn or "9.13.0.50"
    lines = (*FRAMEWORKS[cell.framework].requirements(build), *header_wheels(cell), *content.pip)
    if cell.version == NEWER.version:  # as the data says of its release, and not of TORCH's
        lines += ("setuptools",)
    versions = {
        each.name: builds.lower_bound(str(each.specifier)) or "1.0"
        for each in map(Requirement, lines)
    } | {f"nvidia-cudnn-cu{cell.cuda[:2]}": cudnn}
    stack = Stack(cell.framework, cell.version, build.cuda, cell.cuda, cudnn, None, cell.python)
    stack = replace(stack, linked_in=build.linked_in)
    return LockedImage(
        cell.id,
        replace(stack, gpu_code=build.gpu_code, lowest_driver=judgement.lowest_driver),
        None,
        python=(),
        wheels=tuple(wheel(*pin) for pin in versions.items()),
        clients=(),
        compiler=(wheel("nvcc", "1"),) if compiler_specs(cell) else (),
        sources=tuple(LockedSource(s, "1.0", wheel(s.name, "1.0"), ()) for s in content.sources),
    )


def lock_of(cell):
    inputs = inputs_of(judge(cell), ROOT)
    return Lock({cell.id: image_of(cell)}, inputs={cell.id: inputs})


def with_wheels(lock, **versions):
    """Return the lock with these versions of wheels. None removes one."""
    ((id_, image),) = lock.images.items()
    pins = {file.name: file.version for file in image.wheels}
    pins |= {name.replace("_", "-"): version for name, version in versions.items()}
    wheels = tuple(wheel(name, version) for name, version in pins.items() if version)
    return replace(lock, images={id_: replace(image, wheels=wheels)})


def why_stale(lock, cell):
    each = judge(cell)
    images, dropped = ((), (each,)) if each.errors else ((each,), ())
    plan = Plan(ROOT / "matrix.yaml", "", None, (), images, dropped)
    inputs = {each.cell.id: inputs_of(each, ROOT) for each in images}
    return "".join(stale_cells(lock, plan, inputs).values())


def forget_derived_data():
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("imagebuild.compat.") else ():
            if hasattr(value, "cache_clear") and value is not datafiles.load_data:
                value.cache_clear()


@pytest.fixture
def data():
    """Return a function that gives one data file to change, as a later imagebuild would have it."""
    originals = {}

    def to_change(filename):
        forget_derived_data()
        originals.setdefault(filename, copy.deepcopy(datafiles.load_data(filename)))
        return datafiles.load_data(filename)

    yield to_change
    for filename, original in originals.items():
        datafiles.load_data(filename).update(original)
    forget_derived_data()


def add_release(data, **changes):
    rows = data("torch.json")["wheels"]
    row = next(r for r in rows if (r["version"], r["platform"]) == ("2.8.0", "linux/amd64"))
    rows.append(row | {"version": NEWER.version} | changes)


def drop_gpu_from_cudnn(data, capability, version):
    rows = data("cuda.toml")["architectures"]
    next(row for row in rows if row["capability"] == capability)["cudnn_before"] = version


def add_to_addon(monkeypatch, name, *pip):
    addon = addons.ADDONS[name]
    changed = {**addons.ADDONS, name: replace(addon, content=addon.content + Content(pip=pip))}
    for module in ("imagebuild.addons", "imagebuild.resolve.checksums"):
        monkeypatch.setattr(f"{module}.ADDONS", changed)


def locked(name):
    return lock_of(CELLS[name])


@pytest.mark.parametrize("name", CELLS)
def test_an_upgrade_that_finds_no_fault_leaves_a_lock_current(name, data, monkeypatch):
    lock = with_wheels(locked(name), packaging="25.0", nvidia_nvtx="13.0.85")
    assert why_stale(lock, CELLS[name]) == ""

    nvidia = data("nvidia.json")
    for old, new in (("13.0.3", "13.0.9"), ("12.8.1", "12.8.9")):
        row = nvidia["toolkits"][old]
        nvidia["toolkits"][new] = row | {"wheels": {n: f"{v}1" for n, v in row["wheels"].items()}}
    for major in (12, 13):
        nvidia["libraries"][f"nvidia-cudnn-cu{major}"]["9.90.0.1"] = {"amd64": "2.27"}
    drop_gpu_from_cudnn(data, "7.5", "9.90")
    add_release(data)
    data("notes.toml")["torch"].append({"releases": ["", ""], "requires": ["packaging"]})
    data("notes.toml")["jax"].append({"releases": ["", ""], "numpy": "<9"})
    monkeypatch.setattr(type(FRAMEWORKS["jax"]), "components", ("cuda-nvrtc", "nvtx"))
    monkeypatch.setattr(locking_one, "FETCH_TOOLS", ("uv>=9",))
    add_to_addon(monkeypatch, "jupyter", "packaging")
    assert judge(CELLS[name]).build
    assert why_stale(lock, CELLS[name]) == ""


@pytest.mark.parametrize(
    ("name", "edit", "is_stale"),
    [
        ("torch", {"content": Content(pip=("six",))}, True),
        ("torch", {"content": Content(sources=(SourcePackage("ops"),))}, True),
        ("torch", {"content": Content(apt=("git",), env=(("A", "b"),))}, False),
        ("torch", {"base": "debian:12"}, True),
        ("torch", {"shared_addons": ("jupyter",)}, True),
        ("torch", {"shared_addons": ("devel",)}, True),
        ("torch", {"targets": Targets(("V100",), "570")}, False),  # its pinned cuDNN serves it
        ("torch", {"allow": frozenset([Cause.NUMPY_ABI]), "required": True}, False),
        ("devel", {"shared_addons": ("jupyter", "spark")}, True),
        ("devel", {"content": Content(pip=("jupyterlab",))}, False),
        ("onnx", {"targets": V100}, True),
        ("onnx", {"targets": A100}, False),
        ("onnx on a V100", {"targets": Targets()}, True),
        ("onnx on a V100", {"targets": Targets(("P100", "A100"))}, False),
        ("newer", {"targets": Targets(("H100",))}, True),
        ("newer", {"targets": Targets(("A100",), "570")}, True),
        ("newer", {"allow": frozenset([Cause.NUMPY_ABI])}, True),
        ("newer", {"required": True}, True),
    ],
)
def test_only_an_edit_that_can_change_the_pins_makes_a_lock_stale(name, edit, is_stale):
    reason = why_stale(locked(name), replace(CELLS[name], **edit))
    assert reason.startswith("has other inputs for its ") if is_stale else not reason


@pytest.mark.parametrize(
    ("name", "wheels", "reason"),
    [
        ("old torch", {"setuptools": None}, "lacks setuptools"),
        ("devel", {"ninja": None}, "lacks ninja"),
        ("devel", {"nvidia_cuda_profiler_api_cu12": None}, "lacks nvidia-cuda-profiler-api-cu12"),
        ("jax", {"jaxlib": "0.1"}, "has jaxlib 0.1, and needs jaxlib==0.11.0"),
        ("jax", {"jaxlib": "x"}, "has jaxlib x, and needs jaxlib==0.11.0"),
    ],
)
def test_a_missing_or_unfit_package_is_a_fault(name, wheels, reason):
    assert why_stale(with_wheels(locked(name), **wheels), CELLS[name]) == reason


def test_what_the_data_corrects_is_a_fault(data, monkeypatch):
    locks = {name: locked(name) for name in CELLS}
    rows = {r["version"]: r for r in data("torch.json")["wheels"] if "amd64" in r["platform"]}
    rows["2.8.0"]["gpu_code"] = "sm_80"
    rows["2.4.1"]["compiled"] = {"cuda": "12.0"}
    data("vendor_builds.toml")["torch"] = []
    drop_gpu_from_cudnn(data, "7.5", "9.12")
    drop_gpu_from_cudnn(data, "8.0", "9.13")
    next(row for row in data("cuda.toml")["releases"] if row["minor"] == "13.0")["floor"] = "581"
    add_to_addon(monkeypatch, "jupyter", "ipywidgets>=8")
    reasons = {name: why_stale(lock, CELLS[name]) for name, lock in locks.items()}
    assert reasons["torch"].startswith("records the GPU code sm_70 ")
    assert reasons["old torch"].startswith("has the build for CUDA 12.1 from pypi, not that for")
    assert reasons["onnx"].endswith("and its target GPUs need <9.12")
    assert reasons["newer"] == "has cuDNN 9.13.0.50, and its target GPUs need <9.13"
    assert reasons["jax"] == "records 580 as its lowest driver, not 581"
    assert "lacks ipywidgets>=8" in reasons["devel"]
    assert reasons["onnx on a V100"] == ""


def test_a_missing_nvcc_and_a_wheel_too_new_for_the_base_are_faults():
    cell = CELLS["devel"]
    assert find_faults(judge(cell), replace(image_of(cell), compiler=())) == ["lacks nvcc"]
    cell = replace(TORCH, base="centos:7")
    assert find_faults(judge(cell), image_of(cell)) == [
        "has torch for glibc 2.28, and its base has 2.17"
    ]
    assert not find_faults(judge(replace(cell, allow={Cause.GLIBC_TOO_OLD})), image_of(cell))


def test_an_override_and_what_allow_overrules_are_no_faults():
    cell = replace(ONNX, cudnn="8.9", allow=frozenset([Cause.CUDNN_MISMATCH]))
    assert find_faults(judge(cell), image_of(cell))
    assert not find_faults(judge(cell), replace(image_of(cell), overrides=("nvidia-cudnn-cu12",)))
    for each in (replace(ONNX, cudnn="9.12"), NEWER):
        cell = replace(each, targets=V100, allow=frozenset([Cause.GPU_ARCH_UNSUPPORTED]))
        assert why_stale(lock_of(cell), cell) == ""


@pytest.mark.parametrize(
    ("pythons", "if_locked", "if_dropped"),
    [(["3.12"], "", "was dropped, and the data now accepts it"), (["3.13"], "is now refused", "")],
)
def test_the_data_must_agree_with_what_the_wheels_said(pythons, if_locked, if_dropped, data):
    cell, lock = CELLS["newer"], locked("newer")
    dropped = replace(lock, images={}, dropped={cell.id: ()})
    assert why_stale(dropped, cell) == ""
    add_release(data, pythons=pythons)
    assert why_stale(lock, cell).partition(":")[0] == if_locked
    assert why_stale(dropped, cell) == if_dropped


def test_checking_a_lock_loads_no_resolver_and_no_http_client():
    code = (
        "import sys, pathlib; from imagebuild.lock.locking import current_lock;"
        "from imagebuild.matrix.plan import load_plan;"
        "current_lock(load_plan(pathlib.Path('matrix.yaml')));"
        "assert not {'requests', 'uv', 'tomli_w', 'filelock', 'pypi_simple'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("cell", "setuptools", "reason"),
    [
        (TORCH, "82.0", "lacks setuptools<82, which tensorboard needs"),
        (TORCH, "81.0", ""),
        (TENSORFLOW, "82.0", ""),
        (replace(TENSORFLOW, content=Content(pip=("TensorBoard",))), "82.0", "lacks setuptools<82"),
    ],
)
def test_tensorboard_without_pkg_resources_is_a_fault_unless_it_came_unasked(
    cell, setuptools, reason
):
    lock = with_wheels(lock_of(cell), tensorboard="2.20.0", setuptools=setuptools)
    found = why_stale(lock, cell) or ""
    assert (found[: len(reason)], bool(found)) == (reason, bool(reason))
