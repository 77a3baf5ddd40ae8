"""The add-ons: what each installs, what it requires, and how it proves itself in the container."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from imagebuild.model.cell import Cell
from imagebuild.model.content import Content, SourcePackage
from imagebuild.model.layout import CUDA_HOME, PYTHON


@dataclass(frozen=True)
class Addon:
    name: str
    check: str  # a shell command, run as an arbitrary user with only /tmp to write in
    content: Content = Content()
    system_packages: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by apt or dnf
    frameworks: tuple[str, ...] = ()  # empty: any
    keeps_nvcc: bool = False  # nvcc is in the final image, not only in a builder stage
    needs_builds_cuda: bool = False  # nvcc's minor must be the one that compiled the framework


DEVEL = Addon(
    name="devel",
    keeps_nvcc=True,
    content=Content(pip=("ninja", "setuptools")),  # `torch.utils.cpp_extension` compiles with them
    check=(
        "cd /tmp && printf '#include <cuda_runtime.h>\\n__global__ void k() {}\\n"
        "int main() { k<<<1, 1>>>(); }\\n' > k.cu"
        f' && "${{CUDA_HOME:-{CUDA_HOME}}}/bin/nvcc" k.cu -o k'
    ),
)

DEEPSPEED = Addon(
    name="deepspeed",
    frameworks=("torch",),
    # Its ops compile with -march=native, so they are left to compile on the host that runs them.
    keeps_nvcc=True,
    content=Content(
        sources=(SourcePackage("deepspeed", cuda=False, env=(("DS_BUILD_OPS", "0"),)),)
    ),
    system_packages={"apt": ("libaio-dev",), "dnf": ("libaio-devel",)},
    # It compiles and loads one CUDA op, for one architecture to save time.
    check=(
        'DS_ACCELERATOR=cuda TORCH_CUDA_ARCH_LIST="${TORCH_CUDA_ARCH_LIST##*;}" python -c'
        " 'from deepspeed.ops.op_builder import AsyncIOBuilder, FusedAdamBuilder;"
        " assert AsyncIOBuilder().is_compatible(); FusedAdamBuilder().load().multi_tensor_adam'"
    ),
)

APEX = Addon(
    name="apex",
    frameworks=("torch",),
    needs_builds_cuda=True,
    content=Content(
        sources=(
            SourcePackage(
                "apex",  # the project of this name on PyPI is another one
                git="https://github.com/NVIDIA/apex",
                commit="1bcf66dc11c3f614d6a071b1bb39854189ea3110",
                env=(("APEX_CPP_EXT", "1"), ("APEX_CUDA_EXT", "1")),
                imports=("amp_C", "fused_layer_norm_cuda"),
            ),
        )
    ),
    check="python -c 'from apex.optimizers import FusedAdam'",
)

OPENMPI = Addon(
    name="openmpi",
    content=Content(
        pip=("mpi4py>=4.1",),  # the first release with wheels
        env=(("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")),
        # The dnf family keeps Open MPI off the default paths.
        steps=(
            "[ ! -d /usr/lib64/openmpi ] || { ln -s /usr/lib64/openmpi/bin/* /usr/local/bin;"
            " echo /usr/lib64/openmpi/lib > /etc/ld.so.conf.d/openmpi.conf; ldconfig -X; }",
        ),
    ),
    system_packages={
        "apt": ("libopenmpi-dev", "openmpi-bin", "openssh-client"),
        "dnf": ("openmpi-devel", "openssh-clients", "pmix"),
    },
    check=(
        "ompi_info | grep -qi pmix && mpirun --oversubscribe -n 2 python -c"
        " 'from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2'"
    ),
)

SPARK = Addon(
    name="spark",
    content=Content(
        sources=(SourcePackage("pyspark", cuda=False),),
        env=(("SPARK_HOME", "/opt/spark"), ("PYSPARK_PYTHON", PYTHON)),
        steps=("ln -s $(python -c 'import pyspark; print(*pyspark.__path__)') /opt/spark",),
    ),
    system_packages={
        "apt": ("default-jre-headless", "libnss-wrapper", "procps"),
        "dnf": ("java-17-openjdk-headless", "nss_wrapper", "procps-ng"),
    },
    check="java -version && spark-submit --version",
)

JUPYTER = Addon(
    name="jupyter",
    content=Content(pip=("jupyterlab",)),
    check="jupyter lab --version && jupyter kernelspec list | grep -q python3",
)

ADDONS = {addon.name: addon for addon in (DEVEL, DEEPSPEED, APEX, OPENMPI, SPARK, JUPYTER)}


def addons_of(cell: Cell) -> tuple[Addon, ...]:
    return tuple(ADDONS[name] for name in cell.addons)


def content_of(cell: Cell) -> Content:
    """The add-ons' content, then the user's own."""
    return sum((addon.content for addon in addons_of(cell)), Content()) + cell.content


def keeps_nvcc(cell: Cell) -> bool:
    return any(addon.keeps_nvcc for addon in addons_of(cell))


def needs_nvcc(cell: Cell) -> bool:
    return keeps_nvcc(cell) or any(source.cuda for source in content_of(cell).sources)
