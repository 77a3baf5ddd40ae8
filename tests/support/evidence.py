"""What the probe finds in a sound image of torch 2.8.0, for tests to change one fact of."""

from dataclasses import replace

from imagebuild.compat.gpus import find_gpu
from imagebuild.model.claims import Claims
from imagebuild.model.sizes import GIB, MIB
from imagebuild.model.stack import GpuCode, Stack
from imagebuild.probe import facts
from imagebuild.probe.facts import LoadedLibrary, PackageInfo, StepOutcome
from imagebuild.verification.evidence import ANY_UID, Evidence, ProbeResult

SASS = ["70", "75", "80", "86", "90", "100", "120"]
STACK = Stack(
    "torch", "2.8.0", "12.8", "12.8.1", "9.10.2.21", "2.27.3", "3.12.1", (), GpuCode(tuple(SASS))
)
CLAIMS = Claims("torch2.8.0-cuda12.8-py3.12", STACK, libraries={"nvidia-cudnn-cu12": "9.10.2.21"})
CUDNN_PATH = "/opt/nvidia/nvidia/cudnn/lib/libcudnn.so.9"
FACTS = facts.Facts(
    system=facts.SystemInfo(
        "3.12.1", "/bin/python", ANY_UID, True, "2.36", {"python_version": "3.12"}
    ),
    framework="torch",
    packages=[
        PackageInfo("torch", "2.8.0", ["nvidia-cudnn-cu12==9.10.2.21"]),
        PackageInfo("nvidia-cudnn-cu12", "9.10.2.21"),
    ],
    shm=facts.MemoryLimit(8 * GIB, 128 * MIB),
    memlock=facts.MemoryLimit(-1, 128 * MIB),
    build=facts.BuildInfo("2.8.0+cu128", "12.8", "9.8.0", "2.27.3"),
    links=facts.LinkReport(40),
    loaded={
        "cudart": [LoadedLibrary("/opt/nvidia/nvidia/cuda_runtime/lib/libcudart.so.12", "12.8")],
        "cudnn": [LoadedLibrary(CUDNN_PATH, "9.10.2")],
        "nccl": [LoadedLibrary("/opt/nvidia/nvidia/nccl/lib/libnccl.so.2", "2.27.3")],
    },
    kernels=facts.KernelTargets("/site/torch/lib/libtorch_cuda.so", SASS),
    outcomes=dict.fromkeys(
        ["import", "load", "numpy", "computation", "torch.compile"], StepOutcome("done")
    ),
    finished=True,
)


def evidence(claims=CLAIMS, gpus=(), timed_out=False, **changes):
    """Changes to `loaded` and `outcomes` are merged in; the others replace a fact."""
    for merged in ("loaded", "outcomes"):
        changes[merged] = getattr(FACTS, merged) | changes.get(merged, {})
    answer = ProbeResult(replace(FACTS, **changes), timed_out=timed_out)
    return Evidence(answer, claims, tuple(map(find_gpu, gpus)))


def claiming(**stack):
    return replace(CLAIMS, stack=replace(STACK, **stack))
