"""Small projects, sound and with seeded faults, tried by the real probe."""

import socket
from dataclasses import replace

import pytest

from imagebuild.model.report import ImportFault, Report
from imagebuild.model.service import HealthCheck, Service
from imagebuild.probe.facts import CodeReport, Facts
from imagebuild.verification.evidence import Evidence, ProbeResult
from imagebuild.verification.program import program_checks
from tests.support.evidence import CLAIMS, FACTS
from tests.support.programs import Bench, verdict, verdicts

README = {"README.md": "# Demo\n```sh\n$ python run.py --size 1\n```\n"}
NO_GPU = "raise RuntimeError('Found no NVIDIA driver on your system.')"
NO_NETWORK = "raise OSError('[Errno -3] Temporary failure in name resolution')"
LAZY = """
def __getattr__(name):
    try:
        import absent
    except Exception as error:
        raise RuntimeError('Failed to import lazy.models') from error
"""


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    bench.install("hub", {"hub/__init__.py": "kept = 1"})
    bench.install("old-ui", {"oldui/__init__.py": "from hub import Folder"})
    bench.install("eager", {"eager.py": NO_GPU})
    bench.install("clash", {"clash.py": "raise TypeError('Descriptors cannot be created')"})
    bench.install("ops", {"ops.py": "raise RuntimeError('operator vision::nms does not exist')"})
    bench.install("lazy", {"lazy.py": LAZY})
    return bench


FAULTY = {
    "a missing import": ({"run.py": "import absent"}, "No module named 'absent' (at "),
    "a syntax error": ({"run.py": "import os\ndef f():\n  print 'x'"}, "run.py:3"),
    "one through its own modules": (
        {"run.py": "from a.b import c", "a/b.py": "from . import d", "a/d.py": "import absent"},
        "a/d.py:1",
    ),
    "a syntax error in its own module": ({"run.py": "import a", "a.py": "x = ("}, "a.py:1"),
    "a lost name": ({"run.py": "from hub import Folder"}, "cannot import name 'Folder'"),
    "a lost submodule": ({"run.py": "import hub.gone"}, "'hub.gone'"),
    "a lost base class": ({"run.py": "import hub\nclass A(hub.Gone): pass"}, "'Gone'"),
    "a lost name of Python's": ({"run.py": "from collections import Mapping"}, "'Mapping'"),
    "a lost name of its own": ({"run.py": "from a import b", "a.py": ""}, "'b'"),
    "a package that raises": ({"run.py": "import clash"}, "Descriptors"),
    "one built for another framework": ({"run.py": "import ops"}, "vision::nms"),
    "a lazy package": ({"run.py": "from lazy import Model"}, "'absent'"),
    "a crash": ({"run.py": "import a", "a.py": "import os; os.abort()"}, "SIGABRT"),
    "a fallback that is missing too": (
        {"run.py": "try:\n import gone\nexcept ImportError:\n import absent"},
        "'absent'",
    ),
    "a polite exit": (
        {"run.py": "try:\n import absent\nexcept ImportError:\n raise SystemExit('Get it')"},
        "'absent'",
    ),
    "one under the main guard": (
        {"run.py": "if __name__ == '__main__':\n import absent"},
        "'absent'",
    ),
    "one in the main function": ({"run.py": "def main():\n import absent\nmain()"}, "'absent'"),
    "one behind the need of a GPU": (
        {"run.py": "import a, b", "a.py": f"{NO_GPU}\nimport hub", "b.py": "import oldui"},
        "'Folder'",
    ),
    "one behind a download": ({"run.py": f"{NO_NETWORK}\nimport absent"}, "'absent'"),
    "one behind its arguments": ({"run.py": "raise SystemExit(2)\nimport absent"}, "'absent'"),
    "code that is not on the path": ({"run.py": "import a", "src/a/__init__.py": ""}, "'a'"),
}


@pytest.mark.parametrize(("files", "said"), FAULTY.values(), ids=FAULTY)
def test_a_fault_in_the_imports_of_the_readmes_first_command_fails(bench, files, said):
    check = bench.verify(README | files)["program:run.py"]
    assert check.status == "failed"
    assert said in check.detail


ADDS_PATH = "import os, sys\nsys.path.append(os.path.join(os.path.dirname(__file__), 'lib'))\n"
MAKES_UP = "import sys, hub\nsys.modules['absent'] = hub\n"
SOUND = {
    "no main guard": ({"run.py": "import hub\nopen('trained', 'w')"}, "passed"),
    "an optional import": ({"run.py": "try:\n import absent\nexcept ImportError: pass"}, "passed"),
    "another system's": ({"run.py": "import os\nif os.name == 'nt':\n import absent"}, "passed"),
    "one in an unused function": ({"run.py": "def export():\n import absent"}, "passed"),
    "one after a return": (
        {"run.py": "def main():\n if 1: return\n import absent\nmain()"},
        "passed",
    ),
    "one for type checkers": (
        {
            "run.py": "from __future__ import annotations\nimport typing\n"
            "if typing.TYPE_CHECKING:\n import absent\ndef f(x: absent.T): pass\nimport hub"
        },
        "passed",
    ),
    "a longer path": ({"run.py": f"{ADDS_PATH}import a", "lib/a.py": ""}, "passed"),
    "a made-up module": ({"run.py": f"{MAKES_UP}import absent"}, "passed"),
    "a patched package": ({"run.py": "import hub\nhub.Folder = 1\nimport oldui"}, "passed"),
    "a module that hides a package": ({"run.py": "from hub import a", "hub.py": "a=1"}, "passed"),
    "a file with a BOM": ({"run.py": "\ufeffimport hub\r\n"}, "passed"),
    "a package that needs a GPU": ({"run.py": "import eager\nfrom eager import a"}, "skipped"),
    "its own demand for one": (
        {"run.py": "import a", "a.py": "raise ImportError('This needs a CUDA device')"},
        "skipped",
    ),
    "a download": ({"run.py": "from a import model", "a.py": NO_NETWORK}, "skipped"),
    "a mount": ({"run.py": "import a", "a.py": "open('/models/weights.bin')"}, "skipped"),
    "a secret": ({"run.py": "import os\nos.environ['API_TOKEN']\nimport hub"}, "skipped"),
    "a longer path after a stop": (
        {"run.py": f"{NO_GPU}\n{ADDS_PATH}from a import b", "lib/a.py": "b = 1"},
        "skipped",
    ),
    "training before an import": ({"run.py": "while True: pass\nimport hub"}, "skipped"),
    "a made-up module after a stop": ({"run.py": f"{NO_GPU}\n{MAKES_UP}import absent"}, "warns"),
    "an install at the start": (
        {"run.py": "import os\nos.system('true pip install absent')\nimport absent"},
        "warns",
    ),
    "a shell script that installs": (
        {"README.md": "sh go.sh", "go.sh": "pip install a\npython run.py", "run.py": "import a"},
        "warns",
    ),
    "a branch for hosts with no GPU": (
        {"run.py": "has_cuda = False\nif not has_cuda:\n import absent\nimport hub"},
        "warns",
    ),
    "a notebook's export": ({"run.py": "get_ipython()\nimport hub"}, "warns"),
}


@pytest.mark.parametrize(("files", "expected"), SOUND.values(), ids=SOUND)
def test_a_program_that_would_work_is_not_rejected(bench, files, expected):
    check = bench.verify(README | files)["program:run.py"]
    assert verdict(check) == expected, check.detail
    assert not (bench.app / "trained").exists()


def test_leftovers_and_side_scripts_only_warn_and_none_of_them_is_run(bench):
    guard = "\nif __name__ == '__main__': pass"
    files = {
        "run.py": "",
        "old/two.py": "print 'x'",
        "export.py": f"import shared{guard}",
        "plot.py": f"import shared{guard}",
        "shared.py": "import oldui",
        "train.py": "open('trained', 'w')\nimport hub",
    }
    checks = bench.verify(README | files)
    assert verdicts(checks) == {
        "code": "warns",
        "program:run.py": "passed",
        "program:train.py": "passed",
        "program:export.py": "warns",
        "program:plot.py": "skipped",  # for the same reason
    }
    assert "'Folder'" in checks["program:plot.py"].detail
    assert "old/two.py (line 1" in checks["code"].findings[0].message
    assert not (bench.app / "trained").exists()


def test_a_report_names_the_packages_of_each_failed_import(bench):
    checks = bench.verify({"main.py": "import a\nimport absent", "a.py": "\nimport oldui"})
    report = Report("id", tuple(checks.values()))
    lost, missing = report.import_faults
    assert lost == ImportFault("", ("old-ui",), "hub", "", True, lost.error, "a.py")
    assert (missing.missing, missing.file) == ("absent", "main.py")
    assert Report.from_json(report.as_json()) == report


def test_the_projects_script_fails_with_the_extra_that_it_needs(bench):
    extras = ['absent; extra == "all"', 'more; extra == "all"', 'absent; extra == "cli"']
    files = {"demo/__init__.py": "", "demo/cli.py": "import absent"}
    bench.install("demo", files, requires=extras, entry_points={"demo": "demo.cli:main"})
    check = bench.verify({}, packages=("demo",), code_packages=("demo",))["script:demo"]
    assert check.status == "failed"
    assert "extras: [cli]" in check.findings[0].remedy

    check = bench.verify({}, packages=("demo",))["script:demo"]
    assert verdict(check) == "warns"
    assert "`demo[cli]`" in check.findings[0].remedy


def test_the_scripts_of_a_named_package_must_load(bench):
    files = {"board/__init__.py": "", "board/main.py": "import absent", "board/ok.py": "run = 1"}
    scripts = {"board": "board.main:run", "board-x": "board.main:run", "board-ok": "board.ok:run"}
    bench.install("board", files, entry_points=scripts)
    checks = bench.verify({}, packages=("board",), code_folder="")
    assert verdicts(checks) == {
        "import:board": "passed",
        "script:board": "failed",
        "script:board-x": "warns",
        "script:board-ok": "passed",
    }
    (fault,) = checks["script:board"].import_faults
    assert (fault.package, fault.missing) == ("board", "absent")
    listed = bench.verify({}, packages=("board",), listed=("board",))
    assert verdict(listed["script:board"]) == "warns"


@pytest.mark.parametrize(
    ("code", "listed", "expected"),
    [
        ("", ("old-ui",), "warns"),
        ("try:\n import oldui\nexcept ImportError: pass", ("old-ui",), "warns"),
        ("def show():\n from oldui.blocks import a", ("old-ui",), "failed"),
        ("", (), "failed"),
    ],
)
def test_a_listed_package_must_import_only_if_the_code_imports_it(bench, code, listed, expected):
    files = {"lib/show.py": code, "tests/test_show.py": "import oldui"}
    check = bench.verify(files, packages=("old-ui",), listed=listed)["import:old-ui"]
    assert verdict(check) == expected
    assert [fault.is_fatal for fault in check.import_faults] == [expected == "failed"]


def test_with_no_code_only_a_listed_dependency_of_another_package_may_fail(bench):
    bench.install("engine", {"engine.py": ""}, requires=["plug-in"])
    bench.install("plug-in", {"plug_in.py": "raise OSError('gs is already registered')"})
    names = ("engine", "old-ui", "plug-in")
    checks = bench.verify({}, packages=names, listed=names, code_folder="")
    assert [*verdicts(checks).values()] == ["passed", "failed", "warns"]


def test_listed_packages_share_a_process_and_do_not_suffer_for_it(bench):
    bench.install("heavy", {"heavy.py": "open('imports', 'a').write('x')"})
    for name in "abc":
        bench.install(name, {f"{name}.py": "import heavy"})
    bench.install("shy", {"shy.py": "import os, sys\nif 'a' in sys.modules: os.abort()"})
    names = ("a", "b", "c", "shy", "hub")
    checks = bench.verify({}, packages=names, listed=names, code_folder="")
    assert set(verdicts(checks).values()) == {"passed"}
    assert (bench.app / "imports").read_text() == "x"


def test_a_check_that_is_turned_off_is_skipped_and_not_run(bench):
    bench.install("loud", {"loud.py": "open('ran', 'w')"})
    skipped = ("program:*", "import:LOUD")
    checks = bench.verify({"main.py": "import loud"}, packages=("loud",), skipped_checks=skipped)
    assert {checks[name].detail for name in ("program:main.py", "import:loud")} == {
        "it is turned off"
    }
    assert not (bench.app / "ran").exists()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (("absent-server", "app:api"), "failed"),
        (("sh", "-c", "set -e; PORT=1 exec absent-server --port $PORT"), "failed"),
        (("python", "gone.py"), "failed"),
        (("./plain.sh",), "failed"),
        (("./windows.sh",), "failed"),
        (("python", "/mounted/job.py"), "warns"),
        (("/absent/nvidia-smi",), "skipped"),
        (("sh", "-c", ". env/bin/activate && absent-server"), "passed"),
    ],
)
def test_the_commands_program_must_be_there(bench, command, expected):
    bench.app.mkdir()
    (bench.app / "windows.sh").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    (bench.app / "windows.sh").chmod(0o755)
    check = bench.verify({"plain.sh": "true"}, Service(command))["command"]
    assert verdict(check) == expected


def test_where_the_user_would_own_every_file_reading_them_proves_nothing():
    found = Facts(system=FACTS.system, code=CodeReport(1), finished=True)
    claims = replace(CLAIMS, code_folder="/app")
    evidence = Evidence(ProbeResult(), claims, program=ProbeResult(found))
    assert [check.status for check in program_checks(evidence)] == ["passed"]
    (check,) = program_checks(replace(evidence, why_one_user="there is one user"))
    assert (check.status, check.detail) == ("skipped", "there is one user")


SERVES = "import socket, time\nserver = socket.create_server(('localhost', PORT))\ntime.sleep(99)"
CONNECTS = "import socket; socket.create_connection(('localhost', PORT))"


@pytest.mark.parametrize(
    ("server", "health", "expected", "said"),
    [
        (SERVES, ("python", "-c", CONNECTS), "passed", "health check passes"),
        (SERVES, None, "passed", "listens"),
        (SERVES, ("absent-client", "localhost"), "failed", "absent-client is not on the PATH"),
        (SERVES, ("sh", "-c", "echo 404; exit 22"), "failed", "404"),
        (SERVES.replace("sleep(99)", "sleep(1)\nraise ValueError('late')"), None, "failed", "late"),
        ("raise RuntimeError('boom')", ("true",), "failed", "RuntimeError: boom"),
        ("print('no GPU, so slow')\ndef f():\n import absent\n[f()]", None, "failed", "'absent'"),
        (NO_NETWORK, ("true",), "skipped", "needs the network"),
        (NO_GPU, None, "skipped", "needs a GPU"),
        ("open('/models/weights.bin')", None, "skipped", "a mount"),
        ("import time; time.sleep(99)", None, "warns", "nothing listens"),
    ],
)
def test_a_service_is_started(bench, server, health, expected, said):
    with socket.create_server(("localhost", 0)) as free:
        port = str(free.getsockname()[1])
    check = health and HealthCheck(tuple(word.replace("PORT", port) for word in health))
    service = Service(("python", "serve.py"), ports=(port,), healthcheck=check)
    found = bench.verify({"serve.py": server.replace("PORT", port)}, service)["service"]
    assert verdict(found) == expected, found.detail
    assert said in found.detail


def test_a_service_that_fails_in_a_package_names_it_for_the_retry(bench):
    bench.install("job-kit", {"jobs.py": "def start(): raise NotImplementedError('new')"})
    files = {"serve.py": "import jobs\njobs.start()"}
    found = bench.verify(files, Service(("python", "serve.py"), ports=("1",)))["service"]
    (fault,) = found.import_faults
    assert (fault.through, fault.is_fatal) == (("job-kit",), True)
