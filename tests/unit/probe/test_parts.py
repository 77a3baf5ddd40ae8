import ast
import math
import os
import signal
import sys
from pathlib import Path

import pytest

from imagebuild import probe
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.probe import libraries, workload
from imagebuild.probe.frameworks import FRAMEWORK_NAMES
from imagebuild.probe.steps import StepError, run_forked
from tests.support.native import compile_library

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def test_it_needs_only_python_3_7_and_what_an_image_is_tested_for():
    imported = set()
    for file in Path(probe.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 7))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == {"numpy", *FRAMEWORK_NAMES} - {"none"}


def test_every_framework_has_a_probe():
    assert set(FRAMEWORK_NAMES) == set(FRAMEWORKS)


@pytest.mark.parametrize(
    ("number", "version"),
    [(8906, "8.9.6"), (91301, "9.13.1"), (2804, "2.8.4"), (22703, "2.27.3"), (0, "")],
)
def test_both_forms_of_version_number_are_read(number, version):
    assert libraries.dotted_version(number) == version


def test_a_library_is_known_by_its_whole_name():
    wanted = ["/a/libcudnn.so", "/a/libcudnn.so.9.1.0", "/a/libcudnn-0a1b2c3d.so.8"]
    others = ["/a/libcudnn_ops.so.9", "/libcudnn.so.9/libz.so", "/a/libcudnn.so.9.bak"]
    assert libraries.library_files(wanted + others, "cudnn") == wanted


@pytest.mark.parametrize(
    ("name", "header", "version"),
    [
        ("libcudart.so.11.8.89", "", "11.8"),
        ("libcudart.so.11.0", "#define CUDART_VERSION  11070", "11.7"),
        ("libcudart.so.11.0", "", ""),
    ],
)
def test_cuda_11_tells_its_version_only_in_writing(tmp_path, name, header, version):
    source = "int cudaRuntimeGetVersion(int *version) { return 35; }"
    library = compile_library(tmp_path / "lib" / name, source)
    (tmp_path / "include").mkdir()
    (tmp_path / "include/cuda_runtime_api.h").write_text(header)
    assert libraries.identify_library("cudart", str(library)).version == version


def test_a_cudnn_that_ends_its_process_has_only_its_headers_version(tmp_path):
    source = "void _exit(int); void cudnnGetVersion(void) { _exit(9); }"
    library = str(compile_library(tmp_path / "lib/libcudnn.so.8", source))
    assert libraries.identify_library("cudnn", library).version == ""
    (tmp_path / "include").mkdir()
    macros = "#define CUDNN_MAJOR 8\n#define CUDNN_MINOR 5\n#define CUDNN_PATCHLEVEL 0\n"
    (tmp_path / "include/cudnn_version.h").write_text(macros)
    assert libraries.identify_library("cudnn", library).version == "8.5.0"


def test_a_child_that_dies_tells_how_and_what_it_printed():
    def work():
        os.write(2, b"last words")
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(StepError, match="killed by SIGKILL\nlast words"):
        run_forked(work)


@pytest.mark.parametrize("result", [[[1, 3]], [[1]], [[1, math.nan]]])
def test_a_wrong_result_is_noticed(result):
    with pytest.raises(StepError, match="the result"):
        workload.expect(result, [1, 2])


def test_a_transposed_product_is_a_wrong_one():
    with pytest.raises(StepError):
        workload.expect(list(zip(*workload.PRODUCT, strict=True)), workload.PRODUCT)
