"""The probe as it is sent, run here on the made-up torch and on stand-ins for a driver."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from imagebuild.probe.facts import DeviceInfo, LoadedLibrary, NativeDependency, ProbeRequest, on_gpu
from imagebuild.probe.packages import top_modules
from imagebuild.verification.container import probe_arguments, probe_environment, read_facts
from imagebuild.verification.demands import Demands
from imagebuild.verification.evidence import Evidence, ProbeResult
from tests.support import fake_driver, fake_torch
from tests.support.cli import imagebuild
from tests.support.evidence import CLAIMS
from tests.support.extensions import extension_wheel, library
from tests.support.git import write_files
from tests.support.native import compile_library, fatbin
from tests.support.sabotage import failures
from tests.support.wheels import make_wheel


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    for wheel in fake_torch.write_stack(folder, pythons=["3.12"]):
        if not any(version in wheel.name for _, version in fake_torch.NEWER):
            zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def site(stack, tmp_path):
    return shutil.copytree(stack, tmp_path / "site")


def probe(site, env=None, **request):
    """Its library path is the folder `lib` beside `site`."""
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
        "PYTHONPATH": str(site),
        "LD_LIBRARY_PATH": str(site.parent / "lib"),
        "TMPDIR": str(site.parent),
    }
    variables |= probe_environment(ProbeRequest(60, **request)) | (env or {})
    command = [sys.executable, *probe_arguments()]
    with subprocess.Popen(
        command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        facts = read_facts(process.stdout.read())
    assert facts.finished
    return facts


def append(file, text):
    file.write_text(f"{file.read_text()}\n{text}\n")


def test_the_framework_is_imported_once_and_its_output_is_not_taken_for_facts(site):
    counter = site.parent / "imports"
    append(site / "torch/__init__.py", f"open({str(counter)!r}, 'a').write('x')")
    append(site / "torch/__init__.py", "print('imagebuild-facts {', flush=True)")
    facts = probe(site)
    assert counter.read_text() == "x"
    assert {kind: found[0].version for kind, found in facts.loaded.items()} == {
        "cudart": "12.8",
        "cudnn": "9.10.2",
        "nccl": "2.27.3",
    }
    assert facts.kernels.sass == list(fake_torch.SASS)


def test_facts_outlive_a_crash_in_a_later_step(site):
    append(site / "torch/__init__.py", "def compile(f): import os; os.abort()")
    facts = probe(site)
    assert facts.outcomes["computation"].state == "done"
    assert facts.outcomes["torch.compile"].state == "started"
    assert facts.outcomes["crash"].detail == "killed by SIGABRT"
    assert facts.loaded["cudnn"][0].version == "9.10.2"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("del compile", "has no torch.compile"),
        (
            "def compile(f): raise RuntimeError('Dynamo is not supported on Python 3.12+')",
            "Python 3.12+",
        ),
    ],
)
def test_torch_compile_is_skipped_where_it_does_not_exist(site, change, reason):
    append(site / "torch/__init__.py", change)
    outcome = probe(site).outcomes["torch.compile"]
    assert outcome.state == "skipped"
    assert reason in outcome.detail


@pytest.mark.parametrize(
    ("said", "state"),
    [("Could not find memory addressable by device", "done"), ("libdevice not found", "failed")],
)
def test_xla_fails_only_for_what_stops_it_from_compiling(site, said, state):
    jax = f"""
from unittest.mock import MagicMock
sharding, numpy, ShapeDtypeStruct, jit = (MagicMock() for _ in range(4))
jit().lower().compile.side_effect = ValueError({said!r})
"""
    files = {"jax/__init__.py": jax, "jax/experimental.py": "from jax import numpy as topologies"}
    write_files(site, files | {"jax_plugins/__init__.py": ""})
    outcome = probe(site).outcomes["xla"]
    assert (outcome.state, said in outcome.detail) == (state, state == "failed")


def test_only_needs_that_nothing_meets_are_reported(site, tmp_path):
    def needing(path, name):
        return compile_library(site / path, needs=[compile_library(tmp_path / "away" / name)])

    needing("torch/lib/libdriver_user.so", "libcuda.so.1")
    needing("torch/lib/libsibling_user.so", "libtorch_cuda.so")
    needing("torch/lib/libpreloaded_user.so", "libcublas.so.12")
    needing("nvidia/cufile/lib/libcufile_rdma.so.1", "libmlx5.so.99")
    broken = needing("torch/lib/libbroken.so", "libgomp.so.99")
    assert probe(site).links.unmet == [NativeDependency(str(broken), "libgomp.so.99")]


def test_nvidias_files_are_held_to_their_records(site):
    (site / fake_torch.library_path("nvtx")).unlink()
    with (site / fake_torch.library_path("cublas")).open("ab") as library:
        library.write(b"another release")
    links = probe(site).links
    assert [file.user for file in links.deleted] == ["nvidia-nvtx-cu12"]
    assert [file.user for file in links.replaced] == ["nvidia-cublas-cu12"]


def test_compiled_packages_are_imported_and_read(site, tmp_path):
    operators = compile_library(tmp_path / "ops.so", gpu_code=fatbin(["90"], ["90"]))
    broken = compile_library(tmp_path / "_C.so", "int gone(void); int f(void) { return gone(); }")
    for name, path in [("good", operators), ("bad", broken)]:
        files = {f"{name}/__init__.py": "", f"{name}/{path.name}": path.read_bytes()}
        zipfile.ZipFile(make_wheel(tmp_path, name, "1", files)).extractall(site)
    facts = probe(site, compiled={"Good": [], "bad": [], "absent": []})
    assert facts.outcomes["compiled:Good"].detail == "imported good.ops"
    assert [(each.sass, each.ptx) for each in facts.extensions["Good"]] == [(["90"], ["90"])]
    assert "undefined symbol: gone" in facts.outcomes["compiled:bad"].detail
    assert facts.outcomes["compiled:absent"].detail == "it is not installed"


def test_two_libraries_of_the_same_operators_are_each_loaded_alone(site, tmp_path):
    registers_once = """
        #include <stdlib.h>
        __attribute__((constructor)) static void register_operators(void) {
            if (getenv("OPERATORS")) abort();
            setenv("OPERATORS", "1", 1);
        }
    """
    library = compile_library(tmp_path / "ops.so", registers_once).read_bytes()
    choose = "import ctypes; ctypes.CDLL(__path__[0] + '/_cuda.so')"
    files = {"twin/__init__.py": choose, "twin/_cpu.so": library, "twin/_cuda.so": library}
    zipfile.ZipFile(make_wheel(tmp_path, "twin", "1", files)).extractall(site)
    outcome = probe(site, compiled={"twin": []}).outcomes["compiled:twin"]
    assert outcome.detail == "imported twin._cpu, twin._cuda"


def test_gpu_steps_fail_when_the_framework_falls_back_to_the_cpu(site):
    fake_driver.write_driver(site.parent / "lib")
    facts = probe(site, gpu=True)
    assert facts.driver.devices == [DeviceInfo("Stand-in", (8, 6))] * 2
    for index in (0, 1):
        assert facts.outcomes[on_gpu("gpu-ready", index)].state == "done"
        assert "fell back to the CPU" in facts.outcomes[on_gpu("gpu-matmul", index)].detail


def test_a_gpu_whose_memory_is_taken_is_left_alone(site):
    fake_driver.write_driver(site.parent / "lib", free=100 << 20)
    outcomes = probe(site, gpu=True).outcomes
    assert {outcome.detail for outcome in outcomes.values()} == {
        "only 100 of its 8192 MiB are free"
    }
    assert len(outcomes) == 2


def test_a_driver_that_refuses_is_quoted(site):
    fake_driver.write_driver(site.parent / "lib", 802, "system not yet initialized")
    facts = probe(site, gpu=True)
    assert "error 802: CUDA_ERROR_STAND_IN: system not yet initialized" in facts.driver.error
    assert not facts.outcomes


def test_the_direct_all_reduce_passes_whole_handles_and_reads_every_rank(tmp_path):
    fake_driver.write_driver(tmp_path)
    script = f"""
from imagebuild.probe import driver, libraries
loaded = libraries.LoadResult([{str(fake_driver.write_nccl(tmp_path))!r}])
print(driver.nccl_all_reduce(loaded, [[1, 2], [10, 20]]))
"""
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert printed == "[[11.0, 22.0], [11.0, 22.0]]\n"


def test_nvidias_libraries_outside_its_namespace_are_traced_too(site, tmp_path):
    absent = compile_library(tmp_path / "away/libabsent.so.1")
    broken = compile_library(site / "cusparselt/lib/libextra.so", needs=[absent])
    assert probe(site).links.unmet == [NativeDependency(str(broken), "libabsent.so.1")]


MADE_UP_ONNXRUNTIME = """
import ctypes, os, signal
__version__ = "1.22.0"
def get_available_providers(): return ["CUDAExecutionProvider"]
class SessionOptions:
    def add_session_config_entry(self, *_): pass
def InferenceSession(*_, providers, **__):
    if providers != ["CPUExecutionProvider"]:
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            os.kill(os.getpid(), signal.SIGSEGV)
        ctypes.CDLL(__path__[0] + "/capi/libonnxruntime_providers_cuda.so")
    raise RuntimeError("no CUDA-capable device")
"""


def test_a_cuda_session_that_would_crash_is_tried_only_with_a_driver(site):
    cudnn = site / fake_torch.library_path("cudnn")
    provider = site / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    compile_library(provider, needs=[cudnn], runpath=[str(cudnn.parent)])
    (site / "onnxruntime/__init__.py").write_text(MADE_UP_ONNXRUNTIME)
    # An empty file stops the loader before it reaches a driver that this host may have.
    (site.parent / "lib").mkdir()
    (site.parent / "lib/libcuda.so.1").touch()
    outcomes = probe(site, framework="onnxruntime").outcomes
    assert (outcomes["load"].state, "crash" in outcomes) == ("needs-driver", False)

    fake_driver.write_driver(site.parent / "lib", 100)
    facts = probe(site, framework="onnxruntime")
    assert (facts.outcomes["load"].state, facts.loaded["cudnn"][0].version) == ("done", "9.10.2")


MADE_UP_TENSORFLOW = """
import ctypes
from types import SimpleNamespace as Space
__version__ = "2.13.1"
ctypes.CDLL(__path__[0] + "/libtensorflow_cc.so.2")
test = Space(is_built_with_cuda=lambda: True)
sysconfig = Space(get_build_info=lambda: {"cuda_version": "11.8"}, get_include=lambda: "")
"""


@pytest.mark.parametrize(
    ("banner", "found"),
    [
        ("NCCL version 2.13.4+cudaCUDA_MAJOR", [LoadedLibrary(None, "2.13.4")]),
        ("NCCL version %d", []),
    ],
)
def test_a_nccl_that_is_linked_in_without_its_symbols_is_found(site, banner, found):
    compile_library(site / "tensorflow/libtensorflow_cc.so.2", f'char banner[] = "{banner}";')
    (site / "tensorflow/__init__.py").write_text(MADE_UP_TENSORFLOW)
    assert probe(site, framework="tensorflow").loaded["nccl"] == found


def with_package(site, name="ops", **options):
    zipfile.ZipFile(extension_wheel(site.parent, name, "1.0", **options)).extractall(site)


def verdicts(site, packages=("ops",), gpus=(), **claimed):
    claims = replace(CLAIMS, packages=packages, **claimed)
    facts = probe(site, packages=list(packages), modules=list(claims.modules))
    checks = Demands(claims, gpus).report("id", Evidence(ProbeResult(facts)), "").checks
    return {c.name: c for c in checks if c.name.startswith(("package-", "import:"))}


@pytest.mark.parametrize(
    ("needs", "cause"),
    [
        ({"links": ["libcudart.so.13"]}, "cuda-mismatch"),
        ({"uses": ["_ZN3c103newEv"]}, "package-conflict"),
        ({"sass": ["90"]}, "gpu-arch-unsupported"),
        ({"links": ["libabsent.so.1"]}, "native-library-path"),
    ],
)
def test_a_package_that_does_not_fit_is_named_unless_it_is_excused(site, needs, cause):
    with_package(site, **needs)
    (finding,) = (f for check in verdicts(site, gpus=["A100"]).values() for f in check.findings)
    assert (finding.cause, finding.is_error) == (cause, True)
    assert finding.message.startswith("ops 1.0")
    assert not failures(verdicts(site, gpus=["A100"], excused=("ops",)).values())


def test_a_deleted_library_is_missed(site):
    with_package(site)
    (site / "ops/_C.so").unlink()
    assert "ops/_C.so of ops 1.0 has been deleted" in verdicts(site)["package-libraries"].detail


def test_optional_and_alternative_libraries_are_no_fault(site):
    files = {f"ops/libops_cuda{n}.so": library(links=[f"libcudart.so.{n}"]) for n in (11, 12)}
    with_package(site, files=files | {"ops/libops_rocm.so": library(links=["libhip.so.6"])})
    assert not [finding for check in verdicts(site).values() for finding in check.findings]


def test_a_package_is_imported_without_what_the_probe_has_loaded(site):
    check = "import sys; assert not [name for name in sys.modules if 'probe' in name]"
    with_package(site, "alone", files={"alone/__init__.py": check})
    assert verdicts(site, ("alone",))["import:alone"].status == "passed"


def test_a_source_packages_extensions_can_be_imported_again_alone(site):
    with_package(site, "mine", files={"mine/__init__.py": "open('cfg.json')"})
    request = {"framework": "torch", "compiled": {"mine": ["mine"]}, "only": ["compiled:mine"]}
    facts = probe(site, **request)
    assert "cfg.json" in facts.outcomes["compiled:mine"].detail
    assert ("mine" in facts.own_modules, [*facts.outcomes]) == (True, ["compiled:mine"])


def test_a_package_that_asks_triton_for_a_gpu_is_skipped(site):
    asking = "raise RuntimeError('0 active drivers ([]). There should only be one.')"
    with_package(site, "eager", files={"eager/__init__.py": asking})
    assert verdicts(site, ("eager",))["import:eager"].status == "skipped"


def test_each_package_is_imported_apart_from_the_others(site):
    with_package(site, "first", files={"first/__init__.py": "import os; os.helped = True"})
    with_package(site, "second", files={"second/__init__.py": "import os; os.helped"})
    with_package(site, "third", files={"third/__init__.py": "import os; os.abort()"})
    checks = verdicts(site, ("first", "second", "third"), modules=("first.absent",))
    assert set(failures(checks.values())) == {
        "import:second",
        "import:third",
        "import:first.absent",
    }


@pytest.mark.parametrize(
    ("package", "files", "modules"),
    [
        ("opencv-python", ["cv2/__init__.py", "cv2/cv2.abi3.so", "o.libs/libz.so"], ["cv2"]),
        ("protobuf", ["google/protobuf/__init__.py", "google/_upb/_m.so"], ["google.protobuf"]),
        ("pyyaml", ["yaml/__init__.py", "_yaml/__init__.py", "tests/__init__.py"], ["yaml"]),
        ("six", ["six.py"], ["six"]),
        ("data-only", ["share/data.txt"], []),
    ],
)
def test_a_package_is_imported_by_its_own_modules(package, files, modules):
    assert top_modules(package, files) == modules


def test_facts_are_gathered_by_python_alone_and_judged_elsewhere(site, tmp_path):
    with_package(site, sass=["90"])
    assert imagebuild("verify", "--write-probe", "probe.py", cwd=tmp_path).returncode == 0
    env = {"PYTHONPATH": str(site), "PATH": os.defpath}
    printed = subprocess.check_output([sys.executable, "probe.py"], cwd=tmp_path, env=env)
    (tmp_path / "facts.txt").write_bytes(b"Job 7 starts\r\n" + printed.replace(b"\n", b"\r\n"))
    judge = ("verify", "--facts", "facts.txt", "--gpu", "A100")
    assert "ops 1.0 has no code for the A100" in imagebuild(*judge, cwd=tmp_path, status=1).stdout
    (tmp_path / "facts.txt").write_bytes(printed[:200])
    assert "cut short" in imagebuild(*judge, cwd=tmp_path, status=2).stderr


def test_here_tests_this_environment_with_no_engine(site, tmp_path):
    env = {"PYTHONPATH": str(site), "DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}
    printed = imagebuild("verify", "--here", "--json", "--import", "absent", env=env, status=1)
    checks = {check["name"]: check["status"] for check in json.loads(printed.stdout)["checks"]}
    assert (checks["cudnn"], checks["import:absent"]) == ("passed", "failed")
