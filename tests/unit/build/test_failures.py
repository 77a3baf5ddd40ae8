"""The line of a command's output that tells why it failed, and the matrix's line that asked."""

import pytest

from imagebuild.build.failures import CommandError, CommandOutput, explained

PIPS_END = """
  error: subprocess-exited-with-error
  × Building wheel for demo (pyproject.toml) did not run successfully.
ERROR: Failed building wheel for demo
"""


def output_of(text):
    output = CommandOutput()
    for line in text.splitlines():
        output.add(line)
    return output


@pytest.mark.parametrize(
    ("before", "cause", "after"),
    [
        (
            "a.c:1:2: warning: unused",
            "demo/c.c:1:10: fatal error: av.h: No such file or directory",
            "  241 |\nerror: command '/usr/bin/gcc' failed with exit code 1" + PIPS_END,
        ),
        ("", 'k.cu(12): error: identifier "x" is undefined', "RuntimeError: Error compiling"),
        ("", "nvcc fatal   : Unsupported gpu architecture 'compute_120'", PIPS_END),
        ("Traceback:", "ModuleNotFoundError: No module named 'yaml'", PIPS_END),
        ("Running command", "pkg-config is required for building PyAV", PIPS_END),
        ("Reading package lists...", "E: Unable to locate package ffmepg", ""),
        ("one", "sh: 1: gti: not found", "two"),
        ("no error here", "just the last line", ""),
    ],
)
def test_the_cause_is_the_logs_own_line(before, cause, after):
    assert output_of(f"{before}\n{cause}\n{after}").cause == cause


def test_of_several_packages_the_one_in_the_cause_gives_the_line(tmp_path):
    matrix = tmp_path / "matrix.yaml"
    matrix.write_text("packages:\n  apt:\n    - tree\n    - ffmepg\n")
    output = output_of("E: Unable to locate package ffmepg")
    error = CommandError("installing system packages", ("ffmepg", "tree"), output, 100)

    assert explained(error, matrix, "id").message == (
        "matrix.yaml:4: installing system packages failed: E: Unable to locate package ffmepg"
    )


def test_a_download_that_fails_is_not_the_users_fault(tmp_path):
    output = output_of("curl: (6) Could not resolve host: example.org")
    assert (
        explained(CommandError("a step", (), output, 6), tmp_path / "gone", "id").exit_status == 3
    )
