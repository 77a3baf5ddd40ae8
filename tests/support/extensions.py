"""Made-up wheels with one native extension, which needs what a test says."""

import tempfile
from pathlib import Path

from tests.support.native import compile_library, fatbin
from tests.support.wheels import make_wheel

TAG = "py3-none-manylinux_2_28_x86_64"
NUMPY_1 = 'const char *text = "module compiled against ABI version 0x%x";'


def library(name="_C.so", *, links=(), uses=(), defines=(), sass=(), source=""):
    """The bytes of a library that links to these sonames, and uses and defines these symbols."""
    source += "".join(f"void {each}(void); void *use{each} = {each};" for each in uses)
    source += "".join(f"void {each}(void) {{}}" for each in defines)
    with tempfile.TemporaryDirectory() as folder:
        needs = [compile_library(Path(folder, soname)) for soname in links]
        code = fatbin(sass) if sass else b""
        return compile_library(Path(folder, name), source, needs=needs, gpu_code=code).read_bytes()


def extension(**needs):
    return library(defines=["PyInit__C"], **needs)


def extension_wheel(folder, name, version, *requires, files=(), **needs):
    """Its package imports without its extension, as many do."""
    module = name.replace("-", "_")
    members = {f"{module}/__init__.py": "", f"{module}/_C.so": extension(**needs), **dict(files)}
    return make_wheel(folder, name, version, members, requires, TAG)
