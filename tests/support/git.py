"""Git repositories for tests."""

import subprocess


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def commit(folder, files):
    """Commit these files on `main`, in a new repository if there is none. Return the commit."""
    write_files(folder, files)
    git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", ".")
    git(folder, "commit", "--quiet", "--message", "Change")
    return git(folder, "rev-parse", "HEAD")


def pyproject(name, *requires, version="1.0", more=""):
    return (
        "[build-system]\nrequires = ['setuptools']\n"
        f"[project]\nname = '{name}'\nversion = '{version}'\n"
        f"dependencies = {list(requires)}\n{more}"
    )
