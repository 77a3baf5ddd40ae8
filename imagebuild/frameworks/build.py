"""One GPU build of one release of a framework."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from imagebuild.model.cell import Platform
from imagebuild.model.gpu_code import GpuCode
from imagebuild.model.locked import PYPI


@dataclass(frozen=True)
class Need:
    """What a build needs of cuDNN or of NCCL."""

    lowest: str  # what it was compiled against: the same major and no older minor will do
    pinned: str | None = None  # the one version that its metadata asks for
    own: str | None = None  # the version of the copy inside the build, which it uses instead


@dataclass(frozen=True)
class Build:
    framework: str
    version: str  # the release, with no variant: 2.8.0
    cuda: str  # the minor that it was compiled with: 12.8
    cuda_range: tuple[str, str]  # the lowest and highest minor declared; "12" is any 12.x
    wheel_version: str  # with its variant, as the index has it: 2.8.0+cu126
    pythons: tuple[str, ...]  # minors, in rising order
    glibc: str
    cudnn: Need
    nccl: Need | None  # None when it uses none
    platform: Platform = Platform.AMD64
    source: str = PYPI  # or a vendor's index, such as pytorch-cu126
    linked_in: tuple[str, ...] = ()  # those of cudart, cudnn and nccl that it has its own of
    gpu_code: GpuCode = GpuCode()  # empty when not known for certain
    likely_code: GpuCode = GpuCode()  # an unconfirmed guess, where `gpu_code` is empty
    numpy: str = ""  # a specifier
    undeclared: tuple[str, ...] = ()  # requirements that it has, and that its metadata lacks
    # NVIDIA's wheels and `cuda-toolkit` in its metadata, to specifiers. Empty if never read.
    declared: Mapping[str, str] = field(default_factory=dict)
    unconfirmed: frozenset[str] = frozenset()  # of: build, glibc, cudnn, nccl, numpy
    evidence: str = "read from the wheel"  # or the sources that describe it

    def __hash__(self) -> int:
        """Cheap, since the rules are cached by build."""
        return hash((self.framework, self.version, self.cuda))
