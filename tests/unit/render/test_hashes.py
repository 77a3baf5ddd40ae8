"""The hashes follow content: not Python's names, and not the comments in our own files."""

import shutil
import subprocess
import sys
from dataclasses import make_dataclass

import pytest

from imagebuild.addons import ADDONS
from imagebuild.model.cell import Content, FileCopy
from imagebuild.render.context import digest, shell_code
from tests.support.cli import ROOT

PRINT_HASHES = """
import dataclasses, pathlib, sys
from imagebuild.lock.locking import current_lock
from imagebuild.matrix.plan import load_plan
from imagebuild.render.recipes import make_recipe
plan = load_plan(pathlib.Path(sys.argv[1]))
cell = dataclasses.replace(plan.images[0].cell, shared_addons=("spark",))
recipe = make_recipe(current_lock(plan).images[cell.id], cell, plan.folder)
print(recipe.hash, recipe.system_hash, recipe.claims.inputs)
"""


def test_a_digest_ignores_a_classs_name_its_order_and_its_empty_fields():
    renamed = make_dataclass("Renamed", ["destination", "added_later", "source"])
    assert digest(renamed("/b", (), "a")) == digest(FileCopy("a", "/b"))
    assert digest(renamed("/b", "set", "a")) != digest(FileCopy("a", "/b"))
    assert digest(Content(steps=("a",))) != digest(Content(tests=("a",)))
    assert digest(Content(env=(("A", ""),))) != digest(Content())


def test_only_comments_leave_a_shell_script():
    kept = ["#!/bin/sh", 'echo $# ${a##*/} \'\n# b\' " # c \\" # d" \\# e#f']
    assert shell_code(f"{kept[0]}\n# It's a comment.\n\n{kept[1]} # g\n") == "\n".join(kept)


def test_our_shell_scripts_have_no_here_document_whose_lines_could_pass_for_comments():
    texts = [path.read_text() for path in ROOT.glob("imagebuild/render/*/*.[sj][h2]")]
    texts += [
        text
        for addon in ADDONS.values()
        for text in (addon.entrypoint, *dict(addon.scripts).values())
    ]
    assert not [text for text in texts if "<<" in text]


@pytest.fixture
def hashes_after(tmp_path):
    """Edit a copy of the package, and return the hashes that the copy computes."""
    package = shutil.copytree(ROOT / "imagebuild", tmp_path / "imagebuild")

    def hashes_after(*edits):
        for name, old, new in edits:
            text = (package / name).read_text()
            assert old in text, name
            (package / name).write_text(text.replace(old, new, 1))
        command = [sys.executable, "-c", PRINT_HASHES, ROOT / "matrix.yaml"]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split(" ", 2)

    return hashes_after


def test_our_comments_are_in_no_hash_and_our_code_is(hashes_after):
    before = hashes_after()
    assert before == hashes_after(
        ("fetch/conda_install.py", '"""', '"""Reworded. '),
        ("fetch/conda_install.py", "\nimport ", "\n# New.\nimport "),
        ("render/scripts/install-apt.sh", "set -eu", "# New.\nset -eu # It's new."),
        ("render/templates/Dockerfile.j2", "\nWORKDIR", "\n# New.\nWORKDIR"),
        ("render/steps.py", "Some Kubernetes services", "Reworded. Some Kubernetes services"),
        ("render/templates/entrypoint.sh.j2", "\nwarn()", "\n# New.\nwarn()"),
        ("addons/builtin.yaml", "# Hadoop", "# Reworded. Hadoop"),
        ("addons/builtin.yaml", "# Tells", "# Reworded. Tells"),
    )
    after = hashes_after(("render/scripts/install-apt.sh", "set -eu", "set -eux"))
    assert all(old != new for old, new in zip(before, after, strict=True))
