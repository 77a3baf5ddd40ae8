"""The keys for what ordinary Dockerfiles do: steps, variables, secrets, entry points and tags."""

import pytest

from imagebuild.matrix.plan import load_plan
from imagebuild.model.cell import ShellStep
from imagebuild.model.errors import InputError

TWO_CELLS = "matrix: {framework: torch==2.8.0, cuda: 12.8, python: [3.11, 3.12]}\n"


def test_a_step_is_a_text_or_says_who_runs_it_and_when(load):
    [cell] = load("steps: [a, {run: b, user: 'app:ml'}, {Run: c, before: project}]").cells
    assert cell.content.shell_steps == (
        ShellStep("a"),
        ShellStep("b", user="app:ml"),
        ShellStep("c", before_project=True),
    )


def test_an_override_extends_the_variable_that_the_top_set(load):
    text = """
        env: {PATH: "/a:$PATH", LIBS: /one, PRICE: $5}
        overrides: [{select: "*", env: {PATH: "/b:${PATH}:/c", LIBS: "$LIBS:/two"}}]
        """
    assert dict(load(text).cells[0].content.env) == {
        "PATH": "/b:/a:$PATH:/c",
        "LIBS": "/one:/two",
        "PRICE": "$5",
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("python -m app", ("python", "-m", "app")),
        ("[a, $b]", ("a", "$b")),
        ("cd /srv && exec app", ("sh", "-c", 'cd /srv && exec app "$@"', "sh")),
        ('app "$@" > log', ("sh", "-c", 'app "$@" > log', "sh")),
    ],
)
def test_an_entry_point_gets_the_command_even_through_a_shell(load, text, words):
    assert load(f"entrypoint: {text}").cells[0].service.entrypoint == words


def test_checks_to_skip_and_secrets_add_up(load):
    text = """
        verify: {skip: [Service, "program:tools/*"]}
        secrets: B
        overrides: [{select: "*", verify: {skip: code}, secrets: [A, B]}]
        """
    content = load(text).cells[0].content
    assert content.skipped_checks == ("program:tools/*", "service", "code")
    assert content.secrets == ("B", "A")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env: {PATH: /opt/tool/bin}", "end it with :$PATH"),
        ("env: {PATH: $CUDA_HOME/bin:$PATH}", "write the rest out"),
        ("steps: [{run: a, before: lunch}]", "not a place for a step"),
        ("steps: [{user: app}]", "'run' is missing"),
        ("steps: [echo a: b]", "quote text that holds"),
        ("secrets: [TOKEN=hunter22]", "never its value"),
        ("secrets: [netrc]", "choose another name"),
        ("tags: [acme/ml:latest]", "leave the repository out"),
        ("tags: ['{cudnn}']", "unknown placeholder"),
    ],
)
def test_a_mistake_is_refused_with_its_line(refusal, text, message):
    said = refusal(text)
    assert "matrix.yaml:1" in said
    assert message in said
    assert "hunter22" not in said


def test_tags_are_filled_for_each_image(write):
    text = "release: 1.4.0\ntags: ['{release}-py{python}']\n"
    text += "overrides: [{select: {python: 3.12}, tags: latest}]\n"
    plan = load_plan(write(text + TWO_CELLS))
    assert [each.cell.tags for each in plan.images] == [
        ("1.4.0-py3.11",),
        ("1.4.0-py3.12", "latest"),
    ]


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("latest", "would name both"),
        ("torch2.8.0-cuda12.8-py3.11", "would name both"),
        ("{release}-{id}", "needs a release"),
    ],
)
def test_a_tag_names_one_image(write, tag, message):
    with pytest.raises(InputError, match=message):
        load_plan(write(f"tags: ['{tag}']\n{TWO_CELLS}"))
