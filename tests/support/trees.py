"""Generated trees of files, and patterns for their ignore files."""

import os
import random

from imagebuild.model.errors import InputError
from imagebuild.projects.local_files import LocalFiles

FOLDERS = ["src", "data", "build", "a b", "raw", ".cache"]
FILES = ["a.py", "b.py", "key.pem", "x1.log", ".keep", "Makefile", "é.txt", "#1", "!x", "[a]"]
PARTS = [*FOLDERS, *FOLDERS, "*", "*", "**", "**", "*.py", "*.log", "a.py", "key.pem", ".keep"]
PARTS += ["?.py", "[ab].py", "[^a].py", "[!a].py", "x[0-9].*", "x[[:digit:]].log", "d*", "*a*"]
PARTS += [".*", "**.log", "é*", r"\#1", r"\!x", r"\[a\]", r"a\ b", "*.p[ye]*"]


def seeds(quick):
    """Set IMAGEBUILD_TEST_ROUNDS for a longer comparison."""
    return [random.Random(n) for n in range(int(os.environ.get("IMAGEBUILD_TEST_ROUNDS", quick)))]


def random_tree(rng):
    files = {}
    for _ in range(30):
        folders = rng.choices(FOLDERS[: rng.choice([2, 6])], k=rng.randint(0, 3))
        files["/".join([*folders, rng.choice(FILES)])] = ""
    return files


def random_patterns(rng, parts=PARTS):
    lines = []
    for _ in range(rng.randint(1, 6)):
        glob = "/".join(rng.choices(parts, k=rng.choice([1, 1, 1, 2, 2, 3])))
        start = rng.choice(["", "", "!"]) + rng.choice(["", "", "", "/", "./", "**/"])
        lines.append(start + glob + rng.choice(["", "", "", "/", " ", "/*", "/**"]))
    return rng.choice(["\n", "\r\n"]).join(lines) + "\n"


def chosen(folder, source="."):
    try:
        return set(LocalFiles(folder).select(source).files)
    except InputError as error:
        if error.message.startswith("Nothing of the folder"):
            return set()
        raise
