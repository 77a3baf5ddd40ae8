import pytest

from imagebuild.compat.bases import compiler_for
from imagebuild.compat.builds import releases
from imagebuild.compat.judge import Verdict, judge
from imagebuild.model.cell import Content, SourcePackage
from imagebuild.model.finding import Cause
from imagebuild.model.stack import Platform

ARM = Platform.ARM64
NVIDIA = "nvidia/cuda:12.6.3-runtime-ubuntu22.04"


def outcome(judgement):
    """The verdict, then the causes that decided it."""
    causes = dict.fromkeys(f.cause for f in judgement.errors or judgement.findings)
    return " ".join([judgement.verdict, *causes])


def case(expected, *values, **axes):
    name = " ".join([*values, *(f"{axis}={value}" for axis, value in axes.items())])
    return pytest.param(values, axes, expected, id=name)


BUILDS = [
    case("ok", "torch 2.8.0", "12.8"),
    case("ok", "torch 2.8.0", "12.6.2"),
    case("ok", "tf 2.20.0", "12.8"),
    case("ok", "jax 0.7.2", "13.0", "3.12"),
    case("warn cuda-mismatch", "torch 2.1.2", "12.4"),
    case("refused cuda-mismatch", "torch 2.8.0", "12.4"),
    case("refused cuda-library-missing", "torch 2.8.0", "11.8"),
    case("refused cuda-library-missing", "tf 2.20.0", "13.0"),
    case("refused no-source", "torch 2.8.0", "12.7"),
    case("refused no-source", "torch 2.8.0", "12.8.9"),
    case("refused no-source", "torch 2.8.7", "12.8"),
    case("refused no-source", "torch 1.13.1", "11.6"),
    case("refused no-source", "paddle 2.4.2", "11.7", "3.6"),
    case("refused python-unsupported", "torch 2.1.2", "12.1", "3.12"),
    case("refused python-unsupported", "torch 2.9.0", "12.8", "3.9"),
    case("warn no-data", "onnxruntime 1.20.0", "11.8"),
    case("unknown no-data", "torch 9.0.0", "13.0", "3.12"),
    case("unknown no-data", "onnxruntime 1.20.1", "12.4"),
    case("refused cudnn-mismatch", "onnxruntime 1.20.1", "12.4", cudnn="8.9"),
    case("unknown no-data", "torch 1.12.1", "11.7"),
    case("refused gpu-arch-unsupported", "torch 9.0.0", "13.0", gpu="V100"),
    case("ok", "torch 2.14.1", "13.0", platform=ARM, gpu="GH200"),
    case("refused gpu-arch-unsupported", "torch 2.14.1", "13.0", platform=ARM, gpu="T4"),
    case("refused no-source", "torch 2.5.1", "12.4", platform=ARM),
    case("refused no-source", "tf 2.20.0", "12.5", platform=ARM),
]
LIBRARIES = [
    case("ok", "torch 2.8.0", "12.8", cudnn="9.12", nccl="2.28"),
    case("ok", "torch 2.8.0", "12.8", cudnn="9.10.0"),
    case("ok", "torch 2.1.2", "12.1", nccl="2.18.3", gpu="H800"),
    case("warn cudnn-mismatch", "torch 2.8.0", "12.8", cudnn="9.8"),
    case("refused cudnn-mismatch", "torch 2.8.0", "12.8", cudnn="9.5"),
    case("refused cudnn-mismatch", "torch 2.8.0", "12.8", cudnn="8"),
    case("refused cudnn-mismatch", "tf 2.18.0", "12.5", cudnn="9.1"),
    case("refused cudnn-mismatch no-source", "tf 2.13.0", "11.8", cudnn="8.1"),
    case("refused cudnn-mismatch", "torch 2.1.0", "11.8", cudnn="8.5"),
    case("refused nccl-mismatch", "torch 2.8.0", "12.8", nccl="2.26"),
    case("warn nccl-mismatch", "torch 2.8.0", "12.6", nccl="2.26"),  # its pin is unconfirmed
    case("warn nccl-mismatch", "torch 2.9.0", "12.8", nccl="2.27.3"),
    case("ok", "torch 2.12.0", "13.0", nccl="2.29"),
    case("refused no-source", "torch 2.6.0", "11.8", cudnn="9.12"),
    case("unknown no-data", "torch 2.8.0", "12.8", cudnn="9.99"),
    case("warn nccl-mismatch", "tf 2.20.0", "12.5", nccl="2.18"),
    case("warn nccl-mismatch", "onnxruntime 1.23.2", "12.8", nccl="2.28"),
    case("warn nccl-mismatch", "paddle 3.2.0", "12.9", nccl="2.26"),  # its pin is unconfirmed
    case(
        "warn cudnn-mismatch nccl-mismatch",
        *("torch 2.0.0", "11.8"),
        cudnn="8.9.2",
        nccl="2.16.5",
        gpu="H800",
    ),
]
HARDWARE = [
    case("ok", "torch 2.8.0", "12.6", gpu="GTX 1080"),
    case("ok", "torch 2.8.0", "12.9", gpu="B300", driver="580"),
    case("warn gpu-arch-unsupported", "torch 2.8.0", "12.8", gpu="B300"),
    case("refused gpu-arch-unsupported", "torch 1.13.1", "11.7", gpu="H800"),
    case("refused gpu-arch-unsupported", "torch 2.6.0", "12.8", gpu="RTX 5090"),
    case("refused gpu-arch-unsupported", "torch 2.7.0", "12.8", gpu="V100"),
    case("refused gpu-arch-unsupported", "torch 2.8.0", "12.8", gpu="V100", cudnn="9.12"),
    case("refused gpu-arch-unsupported", "torch 2.8.0", "12.8", gpu="V100", driver="590.44"),
    case("refused gpu-arch-unsupported", "paddle 2.6.2", "11.8", gpu="H800"),
    case("refused gpu-arch-unsupported", "paddle 3.0.0", "12.6", gpu="RTX 5090"),
    case("warn no-data", "paddle 2.6.2", "12.0", gpu="H800"),
    case("warn gpu-arch-unsupported", "torch 2.8.0", "12.8", gpu="P106"),  # an unconfirmed product
    case("warn gpu-arch-unsupported", "tf 2.20.0", "12.8", gpu="RTX PRO 1000"),
    case("ok", "torch 2.3.0", "12.1", gpu="H100"),  # the report on the H20 is about no other
    case("ok", "onnxruntime 1.31.1", "13.0", "3.12", gpu="T4"),
    case("refused gpu-arch-unsupported", "onnxruntime 1.31.1", "13.0", "3.12", gpu="B200"),
    case("warn gpu-arch-unsupported", "tf 2.15.0", "12.2", gpu="H100", driver="535"),
    case("refused driver-too-old", "tf 2.15.0", "12.2", gpu="H100", driver="525.147.05"),
    case("warn driver-too-old", "torch 2.8.0", "12.8", driver="535.104.05"),
    case("warn driver-too-old", "torch 2.8.0", "12.8", driver="525"),
    case("refused driver-too-old", "torch 2.8.0", "12.8", driver="525.60.11"),
    case("refused driver-too-old", "torch 2.9.0", "13.0", driver="575.57.08"),
    case("refused driver-too-old", "torch 2.8.0", "12.8", gpu="RTX 5090", driver="550"),
    case("refused driver-too-old", "torch 2.7.0", "12.6", gpu="A100", driver="470"),
]
BASES = [
    case("ok", "torch 2.5.1", "12.4", base="centos:7"),
    case("refused glibc-too-old", "torch 2.8.0", "12.8", base="centos:7"),
    case("refused glibc-too-old", "torch 2.8.0", "12.8", base="ubuntu:18.04"),
    case("refused glibc-too-old", "torch 2.5.1", "12.4", base="centos:7", cudnn="9.8"),
    case("refused glibc-too-old", "tf 2.20.0", "12.8", base="centos:7"),
    case("refused glibc-too-old", "torch 2.8.0", "12.8", base="alpine:3.20"),
    case("refused glibc-too-new no-source", "paddle 2.3.1", "11.2", base="ubuntu:22.04"),
    case("warn glibc-too-old", "paddle 3.2.0", "12.9", base="ubuntu:18.04"),  # an unconfirmed floor
    case("ok", "paddle 2.5.1", "11.8", base="ubuntu:20.04"),
    case("warn no-data", "torch 2.8.0", "12.8", base="example.test/ours:1"),
    case("warn native-library-path", "torch 2.8.0", "12.8", base=NVIDIA),
    case("warn driver-too-old", "torch 2.7.0", "12.6", base=NVIDIA, gpu="A100", driver="470"),
    case("refused driver-too-old", "torch 2.7.0", "12.6", base=NVIDIA, gpu="4090", driver="550"),
    case("refused driver-too-old", "torch 2.7.0", "12.6", base=NVIDIA, driver="545"),
]
CONTENT = [
    case("ok", "torch 2.6.0", "12.4", own_addons=("apex", "deepspeed", "openmpi")),
    case("refused package-conflict", "jax 0.6.2", "12.8", shared_addons=("deepspeed",)),
    case("refused compiler-unsupported", "torch 2.1.2", "12.4", own_addons=("apex",)),
    case("refused no-source", "torch 2.6.0", "11.8", own_addons=("devel",)),
    case("refused no-source", "tf 2.14.0", "11.8", content=Content(sources=(SourcePackage("x"),))),
    case(
        "refused compiler-unsupported", "tf 2.20", "12.8", own_addons=("devel",), base="debian:13"
    ),
    case("ok", "torch 2.2.2", "12.1", content=Content(pip=("numpy>=1.26", "numpy-quaternion>2"))),
    case("refused numpy-abi", "torch 2.2.2", "12.1", content=Content(pip=("NumPy >= 2",))),
    case("refused numpy-abi", "tf 2.21.0", "12.5", content=Content(pip=("numpy>=2.6",))),
    case("warn numpy-abi", "paddle 2.6.1", "11.8", content=Content(pip=("numpy==2.0.1",))),
]


@pytest.mark.parametrize(
    ("values", "axes", "expected"), BUILDS + LIBRARIES + HARDWARE + BASES + CONTENT
)
def test_outcome(judged, values, axes, expected):
    judgement = judged(*values, **axes)
    assert sorted(outcome(judgement).split()) == sorted(expected.split())
    assert all(finding.message and finding.remedy for finding in judgement.findings)


@pytest.mark.parametrize(
    ("framework", "cuda", "source", "wheel_version"),
    [
        ("torch 2.8.0", "12.8", "pypi", "2.8.0"),
        ("torch 2.8.0", "12.6", "pytorch-cu126", "2.8.0+cu126"),
        ("torch 2.9.0", "12.9", "pypi", "2.9.0"),
        ("paddle 2.6.1", "12.4", "paddle-cu120", "2.6.1.post120"),
        ("paddle 3.3.1", "13.0", "paddle-cu130", "3.3.1"),
        ("onnxruntime 1.17.1", "12.1", "onnxruntime-cu12", "1.17.1"),
    ],
)
def test_cuda_chooses_the_build(judged, framework, cuda, source, wheel_version):
    build = judged(framework, cuda).build
    assert (build.source, build.wheel_version) == (source, wheel_version)


def test_auto_takes_a_cudnn_that_the_oldest_target_can_use(judged):
    assert judged("tf 2.20.0", "12.5", gpu="A100").cudnn_specifier == ""
    volta = judged("tf 2.20.0", "12.5", gpu="V100")
    assert (volta.verdict, volta.cudnn_specifier, volta.cudnn) == ("ok", "<9.11", "9.10.2.21")
    assert judged("tf 2.20.0", "12.5", gpu="V100", cudnn="9").cudnn_specifier == "==9.*,<9.11"


def test_a_patch_release_with_no_wheel_is_replaced_and_the_id_says_so(judged):
    judgement = judged("tf 2.14.0", "11.8", cudnn="8.9.7")
    assert outcome(judgement) == "warn no-source"
    assert judgement.cell.id == "tensorflow2.14.0-cuda11.8-cudnn8.9.6-py3.10"
    assert judgement.cudnn_specifier == "==8.9.6.*"


def test_allow_overrules_only_the_named_cause(judged):
    allow = frozenset({Cause.GPU_ARCH_UNSUPPORTED})
    overruled = judged("torch 1.13.1", "11.7", gpu="H800", allow=allow)
    assert outcome(overruled) == "warn gpu-arch-unsupported"
    still = judged("torch 1.13.1", "11.7", "3.13", gpu="H800", allow=allow)
    assert outcome(still) == "refused python-unsupported"


def test_allow_cannot_conjure_a_build(judged):
    judgement = judged("torch 2.8.0", "11.8", allow=frozenset(Cause))
    assert (judgement.verdict, judgement.build) == (Verdict.REFUSED, None)


def test_a_release_newer_than_the_data_is_judged_by_the_builds_given(cell):
    builds = releases("torch")["2.8.0"]
    assert judge(cell("torch 9.0.0", "12.8"), builds).verdict is Verdict.OK
    assert outcome(judge(cell("torch 9.0.0", "12.8", nccl="2.26"), builds)).endswith(
        "nccl-mismatch"
    )


def test_a_missing_nvcc_names_a_base_that_has_it(judged):
    remedy = judged("torch 2.6.0", "11.8", own_addons=("devel",)).errors[0].remedy
    base = "nvidia/cuda:11.8.0-devel-ubuntu22.04"
    assert base in remedy
    assert judged("torch 2.6.0", "11.8", own_addons=("devel",), base=base).verdict is Verdict.OK


@pytest.mark.parametrize(
    ("cuda", "base", "nvcc", "packages"),
    [
        ("12.8", "debian:12-slim", "conda-forge", ()),
        ("12.1", "ubuntu:24.04", "conda-forge", ("g++-12",)),
        ("12.4", "rockylinux:8", "conda-forge", ("gcc-toolset-13-gcc-c++",)),
        ("11.8", "nvidia/cuda:11.8.0-devel-ubuntu22.04", "base", ()),
    ],
)
def test_nvcc_gets_a_gcc_that_it_accepts(cell, cuda, base, nvcc, packages):
    compiler = compiler_for(cell("torch 2.5.1", cuda, base=base))
    assert (compiler.nvcc, compiler.system_packages) == (nvcc, packages)


def test_too_new_a_gcc_refuses_only_where_a_source_gives_it(judged):
    confirmed = judged("torch 2.6.0", "11.8", own_addons=("devel",), base="debian:13")
    assert any("takes gcc 11 at most" in finding.message for finding in confirmed.errors)
    guessed = judged("torch 2.6.0", "12.4", own_addons=("devel",), base="rockylinux:10")
    assert outcome(guessed) == "warn compiler-unsupported"
