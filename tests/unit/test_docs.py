"""The manual's examples load, its command lines parse, and its links lead somewhere."""

import os
import re
import shlex
from pathlib import Path

import pytest
import typer.main
import wassima
import yaml

import imagebuild
from imagebuild.cli.app import COMMANDS, create_app
from imagebuild.matrix.plan import load_plan
from imagebuild.site.settings import load_site
from tests.support.cli import ROOT
from tests.support.git import write_files

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
CLI = typer.main.get_command(create_app())


def blocks(language):
    return [
        pytest.param(block, id=f"{page.name}-{number}")
        for page in PAGES
        for number, block in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        )
    ]


def command_lines(script):
    """The arguments of each call of imagebuild."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = [*lexer, ";"]
        for start in (n + 1 for n, word in enumerate(words) if word == "imagebuild"):
            end = next(n for n in range(start, len(words)) if set(words[n]) <= set(";|&<>"))
            yield words[start:end]


@pytest.mark.parametrize("text", blocks("yaml"))
def test_an_example_file_loads(text, tmp_path, monkeypatch):
    file = tmp_path / "example.yaml"
    file.write_text(text)
    project = "[project]\noptional-dependencies.gpu = []\n[dependency-groups]\ntrain = []"
    empty = dict.fromkeys(("accepted.txt", "requirements.txt", "uv.lock", "tools/hello"), "")
    write_files(tmp_path, empty | {"pyproject.toml": project})
    if {"matrix", "include"} & set(yaml.safe_load(text)):
        assert load_plan(file).images
        return
    for name in [name for name in os.environ if name.startswith(("IMAGEBUILD_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("IMAGEBUILD_SETTINGS", str(file))
    for name in re.findall(r"\$\{(\w+)\}", text):
        monkeypatch.setenv(name, "secret")
    for key, name in re.findall(r"^(ca|netrc): *(\S+)", text, re.MULTILINE):
        path = tmp_path / Path(name).expanduser()
        assert path.is_relative_to(tmp_path), "an example's path is relative, or starts with ~"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(wassima.generate_ca_bundle().encode() if key == "ca" else b"")
    with_example = load_site()
    monkeypatch.setenv("IMAGEBUILD_SETTINGS", os.devnull)
    assert with_example != load_site()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_fence_hides_an_example_from_loading(page):
    fences = re.findall(
        r"^.*(?:```|~~~) *ya?ml\b.*", page.read_text(), re.MULTILINE | re.IGNORECASE
    )
    assert set(fences) <= {"```yaml"}


@pytest.mark.parametrize("script", blocks("sh"))
def test_a_command_line_parses(script):
    for name, *arguments in command_lines(script):
        command = CLI.commands[name]
        assert command.make_context(name, arguments).command is command


@pytest.mark.parametrize("session", blocks("console"))
def test_a_command_with_its_output_parses(session):
    commands = re.findall(r"^\$ (.*)", session, re.MULTILINE)
    assert commands
    test_a_command_line_parses("\n".join(commands))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_page_installs_the_name_that_another_project_has_on_pypi(page):
    installing = r"(?:install|uvx|uv add|pipx run)(?: +-\S+)* +['\"]?imagebuild(?![\w/.-]| from)"
    assert re.findall(installing, page.read_text()) == []


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_every_command_is_in_the_reference_and_has_an_example_in_its_help():
    reference = (ROOT / "docs/reference.md").read_text()
    for name in (name for names in COMMANDS.values() for name in names):
        assert f"[`{name}" in reference
        assert f"imagebuild {name}" in CLI.commands[name].help, name


@pytest.mark.parametrize("program", blocks("python"))
def test_an_example_program_uses_public_names(program):
    compile(program, "example", "exec")
    assert set(re.findall(r"imagebuild\.(\w+)", program)) <= set(imagebuild.__all__)


def test_the_files_that_the_architecture_names_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    named = re.findall(r"`([a-z_]+/[a-z_/]+\.\w+)`", text)
    assert len(named) > 20
    assert [
        n for n in named if not any((at / n).exists() for at in (ROOT, ROOT / "imagebuild"))
    ] == []
