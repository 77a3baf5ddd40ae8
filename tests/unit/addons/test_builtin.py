"""The built-in add-ons, which are data."""

import subprocess
import sys

from imagebuild.addons import ADDONS
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.launchers import launcher_files
from imagebuild.launchers.launch import Launch
from imagebuild.model import layout
from tests.support.cli import ROOT


def test_they_name_known_frameworks():
    assert list(ADDONS) == ["devel", "deepspeed", "apex", "openmpi", "spark", "jupyter"]
    assert {name for addon in ADDONS.values() for name in addon.frameworks} <= set(FRAMEWORKS)


def test_their_paths_are_those_of_the_layout_and_the_launchers():
    assert f"${{CUDA_HOME:-{layout.CUDA_HOME}}}" in ADDONS["devel"].check
    spark = ADDONS["spark"]
    assert spark.content.env == (("SPARK_HOME", "/opt/spark"), ("PYSPARK_PYTHON", layout.PYTHON))
    [(name, _)] = spark.scripts
    settings = launcher_files("spark", Launch("i:1", "n"))["spark.conf"].data.decode()
    assert f"discoveryScript={layout.SCRIPTS}/{name}\n" in settings


def test_their_shell_scripts_pass_shellcheck():
    for _, text in (script for addon in ADDONS.values() for script in addon.scripts):
        subprocess.run(["shellcheck", "-"], input=text, text=True, check=True)


def test_judging_a_cell_without_addons_does_not_read_them():
    program = (
        "import sys; from imagebuild.compat.judge import judge;"
        "from imagebuild.model.cell import Cell; judge(Cell('torch', '2.8.0', '12.8', '3.12'));"
        "assert not {'pydantic', 'yaml'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
