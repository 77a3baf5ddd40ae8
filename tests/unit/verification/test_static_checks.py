from dataclasses import replace

import pytest

from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.report import Report, Status
from imagebuild.model.sizes import MIB
from imagebuild.model.stack import GpuCode
from imagebuild.probe.facts import (
    BuildInfo,
    Facts,
    KernelTargets,
    LinkReport,
    LoadedLibrary,
    MemoryLimit,
    NativeDependency,
    NativeLibrary,
    StepOutcome,
)
from imagebuild.verification.evidence import Evidence, ProbeResult, failure_finding
from imagebuild.verification.static import check_commands, static_checks
from tests.support.evidence import CLAIMS, CUDNN_PATH, FACTS, claiming, evidence
from tests.support.sabotage import by_name, failures


def checks(**changes):
    return by_name(static_checks(evidence(**changes)))


def failed(**changes):
    return failures(static_checks(evidence(**changes)))


def warnings(check):
    return [f.cause.value for f in check.findings if f.severity == "warning"]


@pytest.mark.parametrize("claims", [CLAIMS, None], ids=["ours", "foreign"])
def test_a_sound_image_passes_every_check_with_no_finding(claims):
    kernels = {"ops": [NativeLibrary("ops/_C.so", is_extension=True, sass=["90"])]}
    results = checks(claims=claims, gpus=["H800"], libraries=kernels).values()
    assert {(check.status, check.findings) for check in results} == {(Status.PASSED, ())}


@pytest.mark.parametrize(
    ("stack", "check", "cause"),
    [
        ({"python": "3.1"}, "python", "label-mismatch"),
        ({"version": "2.8.1"}, "framework", "label-mismatch"),
        ({"variant": "12.6"}, "cuda-build", "cuda-mismatch"),
        ({"cuda": "12.9.1"}, "cuda-runtime", "cuda-mismatch"),
        ({"cudnn": "9.10.1.4"}, "cudnn", "cudnn-mismatch"),
        ({"nccl": "2.28.9"}, "nccl", "nccl-mismatch"),
        ({"gpu_code": GpuCode(("80",))}, "gpu-architectures", "label-mismatch"),
    ],
)
def test_each_label_is_held_to_the_facts(stack, check, cause):
    assert failed(claims=claiming(**stack)) == {check: {cause}}


@pytest.mark.parametrize(
    ("need", "cause"),
    [
        (NativeDependency("/a.so", "libcudnn_ops.so.9"), "cudnn-mismatch"),
        (NativeDependency("/a.so", "/x/libcudnn.so.9", "libcudnn.so.9"), "cudnn-mismatch"),
        (NativeDependency("paddle", "libnccl.so"), "nccl-mismatch"),
        (NativeDependency("/a.so", "libcublasLt.so.12"), "cuda-library-missing"),
        (NativeDependency("/a.so", "libgomp.so.1"), "native-library-path"),
        (
            NativeDependency("/a.so", "/x/libnvJitLink.so.12", "libnvJitLink.so.12"),
            "native-library-path",
        ),
        (NativeDependency("/a.so", "/lib/libc.so.6", "GLIBC_2.38"), "glibc-too-old"),
        (NativeDependency("/a.so", "/lib/libstdc++.so.6", "GLIBCXX_3.4.32"), "glibc-too-old"),
    ],
)
def test_an_unmet_need_has_its_cause(need, cause):
    assert failed(links=LinkReport(40, [need])) == {"native-libraries": {cause}}


def test_only_the_major_of_jaxs_cuda_is_certain():
    assert failed(framework="jax", claims=claiming(variant="12.6")) == {}
    assert failed(framework="jax", claims=claiming(variant="13.0")) == {
        "cuda-build": {"cuda-mismatch"}
    }


def test_an_unknown_framework_is_held_to_the_labelled_cuda_minor():
    assert failed(framework="unknown", claims=claiming(variant="12.6")) == {
        "cuda-build": {"cuda-mismatch"}
    }


def test_one_missing_library_is_one_finding():
    needs = [NativeDependency(f"/{n}.so", "libgomp.so.1") for n in range(30)]
    assert len(checks(links=LinkReport(40, needs))["native-libraries"].findings) == 1


def test_a_deleted_file_fails_only_our_images():
    links = LinkReport(40, deleted=[NativeDependency("nvidia-cudnn-cu12", "/x/libcudnn_cnn.so.9")])
    assert failed(links=links) == {"native-libraries": {"cudnn-mismatch"}}
    assert warnings(checks(links=links, claims=None)["native-libraries"]) == ["cudnn-mismatch"]


def test_a_foreign_image_may_lack_an_nccl_that_nothing_links_to():
    assert (
        failed(links=LinkReport(40, [NativeDependency("torch", "libnccl.so")]), claims=None) == {}
    )
    assert (
        failed(links=LinkReport(40, [NativeDependency("/a.so", "libnccl.so.2")]), claims=None) != {}
    )


def test_a_second_copy_warns_and_fails_once_it_is_the_one_loaded():
    copy = "/usr/lib/libcudnn.so.9"
    assert warnings(checks(copies={"cudnn": [copy]})["cudnn"]) == ["native-library-path"]
    loaded = {"cudnn": [LoadedLibrary(copy, "9.10.2")]}
    assert failed(loaded=loaded) == {"cudnn": {"native-library-path"}}
    assert failed(loaded=loaded, claims=None) == {}


@pytest.mark.parametrize(
    ("version", "serves"), [("9.8.0", True), ("9.12.0", True), ("9.5.1", False), ("10.9.0", False)]
)
def test_a_foreign_cudnn_must_serve_the_build(version, serves):
    result = failed(
        claims=None, loaded={"cudnn": [LoadedLibrary("/usr/lib/libcudnn.so.9", version)]}
    )
    assert result == ({} if serves else {"cudnn": {"cudnn-mismatch"}})


def test_a_library_that_is_not_loaded_or_hides_its_version_fails():
    assert failed(loaded={"cudart": []}) == {"cuda-runtime": {"cuda-library-missing"}}
    assert failed(loaded={"nccl": []}) == {"nccl": {"nccl-mismatch"}}
    assert failed(loaded={"cudnn": [LoadedLibrary(CUDNN_PATH, "")]}) == {
        "cudnn": {"cudnn-mismatch"}
    }


def test_a_library_is_not_blamed_for_another_that_kept_it_from_loading():
    links = LinkReport(40, [NativeDependency("/libprovider.so", "libcudnn.so.9")])
    assert set(failed(links=links, loaded={"cudart": [], "cudnn": []})) == {
        "native-libraries",
        "cudnn",
    }


def test_a_framework_with_no_nccl_skips_it():
    result = checks(claims=claiming(nccl=None), loaded={"nccl": []})
    assert result["nccl"].status is Status.SKIPPED


def test_a_linked_in_library_is_what_the_label_must_name():
    facts = {
        "loaded": {"nccl": [LoadedLibrary(None, "2.25.1")]},
        "build": BuildInfo("2.8.0", "12.8"),
    }
    assert failed(claims=claiming(nccl="2.25.1", linked_in=("nccl",)), **facts) == {}
    assert failed(**facts) == {"nccl": {"nccl-mismatch"}}


def test_a_cpu_build_has_one_cause():
    facts = {
        "build": BuildInfo("2.8.0+cpu", None),
        "kernels": KernelTargets(""),
        "loaded": {"cudnn": []},
    }
    assert failed(**facts) == {"cuda-build": {"cpu-build"}}


@pytest.mark.parametrize("claims", [claiming(gpu_code=GpuCode()), None], ids=["ours", "foreign"])
def test_cards_are_judged_from_the_binaries(claims):
    ampere = KernelTargets("/libtorch_cuda_cu.so", ["70", "80", "86"])
    assert failed(claims=claims, kernels=ampere, gpus=["A100", "RTX 4090"]) == {}
    unsupported = {"gpu-architectures": {"gpu-arch-unsupported"}}
    assert failed(claims=claims, kernels=ampere, gpus=["H800"]) == unsupported
    assert (
        failed(claims=claims, kernels=KernelTargets("/a.so", error="bad"), gpus=["T4"])
        == unsupported
    )
    through_ptx = checks(claims=claims, kernels=replace(ampere, ptx=["86"]), gpus=["H800"])
    assert warnings(through_ptx["gpu-architectures"]) == ["gpu-arch-unsupported"]


def test_an_allowed_cause_only_warns():
    result = checks(claims=replace(CLAIMS, allowed=("gpu-arch-unsupported",)), gpus=["P100"])
    assert result["gpu-architectures"].status is Status.PASSED
    assert warnings(result["gpu-architectures"]) == ["gpu-arch-unsupported"]


def test_a_limit_that_the_host_holds_down_warns():
    held = replace(
        evidence(memlock=MemoryLimit(8 * MIB, 8 * MIB)), granted=RuntimeNeeds(memlock=8 * MIB)
    )
    memlock = by_name(static_checks(held))["memlock"]
    assert (memlock.status, warnings(memlock)) == (Status.PASSED, ["memlock-too-low"])


def test_a_limit_that_was_not_granted_or_cannot_be_used_fails():
    assert failed(memlock=MemoryLimit(MIB, MIB)) == {"memlock": {"memlock-too-low"}}
    assert failed(shm=MemoryLimit(64 * MIB, 64 * MIB)) == {"shm": {"shm-too-small"}}
    assert failed(shm=replace(FACTS.shm, error="killed by SIGBUS")) == {"shm": {"shm-too-small"}}


def test_only_our_images_promise_a_compiler_and_any_user():
    facts = {
        "outcomes": {"torch.compile": StepOutcome("failed", "there is no C++ compiler: g++")},
        "system": replace(FACTS.system, uid=0, read_only_root=False),
    }
    assert set(failed(**facts)) == {"torch.compile", "any-user"}
    foreign = checks(claims=None, **facts)
    assert {foreign[name].status for name in ("torch.compile", "any-user")} == {Status.SKIPPED}


def test_any_user_is_skipped_where_the_engine_has_only_one_uid():
    as_root = replace(evidence(system=replace(FACTS.system, uid=0)), why_one_user="it has one")
    [check] = [each for each in static_checks(as_root) if each.name == "any-user"]
    assert (check.status, check.detail) == (Status.SKIPPED, "it has one")
    assert checks(system=replace(FACTS.system, uid=0))["any-user"].status is Status.FAILED


def test_a_crash_fails_the_step_that_was_running():
    outcomes = {
        "computation": StepOutcome("started"),
        "crash": StepOutcome("failed", "killed by SIGILL"),
    }
    assert "SIGILL" in checks(outcomes=outcomes)["computation"].detail


def test_the_time_limit_fails_and_names_the_step():
    result = failed(outcomes={"numpy": StepOutcome("started")}, finished=False, timed_out=True)
    assert result == {"probe": {"check-failed"}, "numpy": {"check-failed"}}


@pytest.mark.parametrize(
    "facts",
    [Facts(), Facts(finished=True), Facts(system=FACTS.system, framework="torch", finished=True)],
)
def test_missing_facts_never_add_up_to_a_pass(facts):
    assert not Report("id", tuple(static_checks(Evidence(ProbeResult(facts), CLAIMS)))).passed


def test_addons_and_tests_report_their_commands():
    claims = replace(CLAIMS, addons=("jupyter", "future"), tests=("true", "make check"))
    outcomes = {
        "addon:jupyter": StepOutcome("done"),
        "test:1": StepOutcome("done"),
        "test:2": StepOutcome("failed", "exit status 2", "no rule for check"),
    }
    result = checks(claims=claims, outcomes=outcomes)
    names = ["addon:jupyter", "addon:future", "test:1", "test:2"]
    assert [result[name].status for name in names] == ["passed", "skipped", "passed", "failed"]
    assert result["test:2"].detail == "`make check` failed: exit status 2, after: no rule for check"


def test_an_addon_of_the_users_is_checked_by_the_command_in_its_label():
    claims = replace(CLAIMS, addons=("viewer",), addon_checks={"viewer": "viewer --version"})
    assert check_commands(claims)["addon:viewer"] == "viewer --version"
    result = checks(claims=claims, outcomes={"addon:viewer": StepOutcome("failed", "status 127")})
    assert result["addon:viewer"].status == "failed"


@pytest.mark.parametrize(
    ("outcome", "gpu", "status"),
    [
        (StepOutcome("done", "imported ops"), "H100", "passed"),
        (StepOutcome("done", "imported ops"), "A100", "failed"),
        (StepOutcome("failed", "import ops: undefined symbol: f"), "H100", "failed"),
        (StepOutcome("failed", "libcuda.so.1: cannot open shared object file"), "H100", "skipped"),
        (StepOutcome("failed", "libcuda.so.1: cannot open shared object file"), "A100", "failed"),
    ],
)
def test_a_compiled_package_must_import_and_serve_the_cards(outcome, gpu, status):
    result = checks(
        claims=replace(CLAIMS, compiled={"ops": []}),
        gpus=[gpu],
        outcomes={"compiled:ops": outcome},
        extensions={"ops": [KernelTargets("/ops.so", ["90"])]},
    )["compiled:ops"]
    assert result.status == status
    assert "sm_90" in result.detail or "undefined symbol" in result.detail


@pytest.mark.parametrize(("kind", "hinted"), [("AttributeError", True), ("MemoryError", False)])
def test_a_missing_name_suggests_that_a_dependency_is_too_new(kind, hinted):
    finding = failure_finding("Importing tensorflow", f"{kind}: no `_tf_api_names`")
    assert ("exclude_newer" in finding.remedy) == hinted
