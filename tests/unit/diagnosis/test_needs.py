"""Missing programs and headers, changed APIs and open files. The logs are model-written."""

import pytest

from imagebuild.diagnosis.reader import explain_text

SPAWN = (
    "    raise child_exception_type(errno_num, err_msg, err_filename)\n"
    "FileNotFoundError: [Errno 2] No such file or directory: '{}'"
)
IN_A_PACKAGE = (
    '  File "/opt/python/lib/python3.12/site-packages/old/a.py", line 3\n    use()\n    ^^^^^\n'
)


@pytest.mark.parametrize(
    ("log", "cause", "package"),
    [
        (SPAWN.format("ffprobe"), "program-missing", "ffmpeg"),
        (SPAWN.format("unzip"), "program-missing", "unzip"),
        ("/bin/sh: 1: pkg-config: not found", "program-missing", "pkg-config"),
        ("bash: line 1: wget: command not found", "program-missing", "wget"),
        ("ImportError: Bad git executable.", "program-missing", "git"),
        (
            "Unable to get page count. Is poppler installed and in PATH?",
            "program-missing",
            "poppler-utils",
        ),
        ("RuntimeError: espeak not installed on your system", "program-missing", "espeak-ng"),
        ("RuntimeError: CMake must be installed to build dlib", "program-missing", "cmake"),
        ("Error: pg_config executable not found.", "program-missing", "libpq-dev"),
        ("error: command 'swig' failed: No such file or directory", "program-missing", "swig"),
        ("CMAKE_MAKE_PROGRAM is not set.", "program-missing", "make"),
        (
            "a.c:9:10: fatal error: portaudio.h: No such file or directory",
            "header-missing",
            "portaudio19-dev",
        ),
        (
            "a.c:1:10: fatal error: X11/Xlib.h: No such file or directory",
            "header-missing",
            "libx11-dev",
        ),
        ("a.c:1:10: fatal error: 'zlib.h' file not found", "header-missing", "zlib1g-dev"),
        ("No package 'libavformat' found", "header-missing", "libavformat-dev"),
        (
            "/usr/bin/ld: cannot find -lsndfile: No such file or directory",
            "header-missing",
            "libsndfile1-dev",
        ),
    ],
)
def test_the_remedy_names_the_key_and_the_package(log, cause, package):
    (finding,) = explain_text(log)
    assert finding.cause == cause
    assert finding.remedy.startswith(f"Add {package} to `packages.apt`")


@pytest.mark.parametrize(
    ("log", "cause", "advice"),
    [
        (SPAWN.format("acmetool"), "program-missing", "`packages.apt`"),
        ('exec: "acmetool": executable file not found in $PATH', "program-missing", "PATH"),
        ("error: can't find Rust compiler", "program-missing", "`rust`"),
        ("a.c:1:10: fatal error: acme.h: No such file or directory", "header-missing", "-dev"),
        (
            "a.c:1:10: fatal error: Python.h: No such file or directory",
            "header-missing",
            "python3-dev",
        ),
        ("a.c:1:10: fatal error: cuda_runtime.h: No such file", "cuda-library-missing", "devel"),
        ("OSError: PortAudio library not found", "native-library-path", "libportaudio2"),
        ("sh: 1: nvcc: not found", "cuda-library-missing", "devel"),
        ("OSError: [Errno 24] Too many open files: 'a.png'", "nofile-too-low", "nofile="),
        (
            "unable to open shared memory object </torch_1_2>: Too many open files (24)",
            "nofile-too-low",
            "nofile=",
        ),
        ("RuntimeError: received 0 items of ancdata", "nofile-too-low", "nofile="),
        (
            "ImportError: cannot import name 'packaging' from 'pkg_resources'",
            "setuptools-missing",
            "<70",
        ),
    ],
)
def test_one_line_has_one_cause(log, cause, advice):
    (finding,) = explain_text(log)
    assert (finding.cause, finding.is_error) == (cause, True)
    assert advice in finding.remedy


@pytest.mark.parametrize(
    ("log", "is_sure"),
    [
        ("ImportError: cannot import name 'A' from 'hub' (/x/site-packages/hub/a.py)", True),
        ("ModuleNotFoundError: No module named 'torchvision.transforms.functional_tensor'", True),
        ("AttributeError: module 'PIL.Image' has no attribute 'ANTIALIAS'", True),
        ("TypeError: Descriptors cannot be created directly.", True),
        (IN_A_PACKAGE + "AttributeError: module 'acme' has no attribute 'old'", True),
        (IN_A_PACKAGE + "TypeError: Client() got an unexpected keyword argument 'proxies'", False),
        ("AttributeError: module 'acme' has no attribute 'old'", False),
    ],
)
def test_a_changed_api_is_sure_only_where_an_installed_package_shows_it(log, is_sure):
    (finding,) = explain_text(log)
    assert (finding.cause, finding.is_error) == ("api-changed", is_sure)


def test_the_cause_of_a_failed_compile_is_found_far_above_its_end():
    log = "sh: 1: git: not found\npkg-config is required for building PyAV\n" + "  241 |\n" * 500
    assert explain_text(log)[0].message.endswith("Line 2: pkg-config is required for building PyAV")
