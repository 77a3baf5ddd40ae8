"""Which changed paths leave an earlier image's facts standing."""

from dataclasses import replace

import pytest

from imagebuild.probe.facts import DONE, CodeReport, Facts, StepOutcome, SystemInfo
from imagebuild.verification.reuse import carry_over

SITE = "/opt/python/lib/python3.12/site-packages"
PATH = ["/app", "/opt/python/lib/python3.12", SITE]
SOUGHT = {"import": ["torch", "optree"], "import:mine": ["mine", "torch"], "import:rich": ["rich"]}
FACTS = Facts(
    system=SystemInfo("3.12.1", "python", 1, True, "2.36", {}, PATH, ["_distutils_hack"]),
    outcomes=dict.fromkeys(SOUGHT, StepOutcome(DONE)),
    sought=SOUGHT,
    finished=True,
)
ENVIRONMENT = {"PATH": "/opt/python/bin:/app/bin", "PYTHONPATH": "/app", "LANG": "C"}


@pytest.mark.parametrize(
    ("path", "repeated"),
    [
        ("/app/train.py", ()),
        ("/app/models/torch.py", ()),
        ("/usr/src/app/main.py", ()),
        ("/srv/weights.json", ()),
        ("/app/mine/model.py", ("import:mine",)),
        (f"{SITE}/mine/__pycache__/model.cpython-312.pyc", ("import:mine",)),
        (f"{SITE}/mine-1.0.dist-info/RECORD", ()),
        ("/app/rich.py", ("import:rich",)),
    ],
)
def test_only_the_imports_that_sought_a_changed_module_run_again(path, repeated):
    carried = carry_over("sha256:1", FACTS, {path: True}, ENVIRONMENT)
    assert carried.repeat == repeated
    assert carried.facts.outcomes.keys() == SOUGHT.keys() - set(repeated)


@pytest.mark.parametrize(
    "path",
    [
        "/app/torch.py",
        "/app/torch/__init__.py",
        "/app/__pycache__/torch.cpython-312.pyc",
        "/app/optree.py",  # the framework tries it, and goes on if it is missing
        "/app/random.py",
        "/app/sitecustomize.py",
        "/app/_distutils_hack/__init__.py",
        "/app/bin/gcc",
        "/app/lib/libcudnn.so.9",
        "/app/numpy-1.0.dist-info/METADATA",
        "/app",
        f"{SITE}/torch/version.py",
        f"{SITE}/hook.pth",
        "/opt/python/lib/python3.12/config/Makefile",
        "/opt/nvidia/nvidia/cuda_runtime/include/cuda.h",
        "/etc/ld.so.preload",
        "/usr/local/bin/imagebuild-entrypoint",
    ],
)
def test_nothing_is_carried_over_a_path_that_the_framework_could_read(path):
    assert carry_over("sha256:1", FACTS, {path: True}, ENVIRONMENT) is None


def test_nothing_is_carried_over_a_link_or_a_deletion():
    assert carry_over("sha256:1", FACTS, {"/srv/link": False}, ENVIRONMENT) is None


def test_what_reaches_the_users_own_code_runs_again_whatever_changed():
    facts = replace(FACTS, own_modules=["mine"], sought=SOUGHT | {"compiled:mine": ["mine"]})
    carried = carry_over("sha256:1", facts, {"/app/cfg.json": True}, ENVIRONMENT, ["rich"])
    assert carried.repeat == ("compiled:mine", "import:mine", "import:rich")


@pytest.mark.parametrize("module", ["optree", "sitecustomize"])
def test_nothing_is_carried_over_if_the_framework_runs_the_users_own_code(module):
    facts = replace(FACTS, own_modules=[module])
    assert carry_over("sha256:1", facts, {"/app/cfg.json": True}, ENVIRONMENT) is None


def test_a_script_runs_again_like_an_import_and_so_does_an_import_that_crashed():
    facts = replace(FACTS, sought=SOUGHT | {"script:show": ["helper"], "import:dead": []})
    carried = carry_over("sha256:1", facts, {"/app/helper.py": True}, ENVIRONMENT)
    assert carried.repeat == ("import:dead", "script:show")


def test_only_changed_files_and_those_that_did_not_compile_are_compiled_again():
    changed = {"/app/train.py": True, "/app/cfg.json": True}
    assert carry_over("sha256:1", FACTS, changed, ENVIRONMENT).to_compile is None
    facts = replace(FACTS, code=CodeReport(9, invalid={"/app/old.py": "line 1"}))
    carried = carry_over("sha256:1", facts, changed, ENVIRONMENT)
    assert carried.to_compile == ["/app/old.py", "/app/train.py"]
