"""Credentials stay out of an image, or stop its build. Every one here is made up."""

import pytest

from imagebuild.model.cell import Content, FileCopy, ProjectCode, SourcePackage
from imagebuild.model.errors import InputError
from imagebuild.model.service import Service
from imagebuild.render.secrets import refuse_secrets
from tests.support.git import commit, write_files
from tests.unit.render.test_recipes import varied

TOKEN = "hf_" + "aBcDeFgHiJkLmNoPq" * 2
KEY = "-----BEGIN " + "PRIVATE KEY-----\n" + "MIIEvQ" * 11 + "\n"
ADDRESS = "https://ci:" + "Tr0ub4dor@pypi.example.com/simple"
ALLOW = "  # pragma: allowlist secret"


def checked(folder, files=None, **changes):
    write_files(folder, {"matrix.yaml": "", "a.py": "", **(files or {})})
    recipe = varied(folder, **{"project": ProjectCode("."), **changes})
    refuse_secrets([recipe], folder / "matrix.yaml")
    return recipe


def refusal(folder, files=None, **changes):
    with pytest.raises(InputError) as caught:
        checked(folder, files, **changes)
    said = f"{caught.value.message}\n{caught.value.remedy}"
    assert TOKEN not in said
    assert "Tr0ub4dor" not in said
    return said


def test_credential_files_stay_out_with_no_ignore_file_even_if_they_are_tracked(tmp_path):
    names = [".env", "svc/.env.production", "keys/id_rsa", ".netrc", ".aws/credentials"]
    secret = dict.fromkeys(names, "x") | {"tls/server.pem": KEY, ".npmrc": "_authToken=0123abcd"}
    secret["account.json"] = '{"private_key": "' + KEY.replace("\n", "\\n") + '"}'
    harmless = [".env.example", "keys/id_rsa.pub", "env.py", "tokenizer/token", "tls/ca.pem"]
    commit(tmp_path, secret | dict.fromkeys(harmless, "-----BEGIN CERTIFICATE-----"))
    recipe = checked(tmp_path)
    assert set(recipe.project) == {"a.py", "matrix.yaml", *harmless}
    [note] = recipe.notes
    assert all(name in note for name in secret)
    assert "name it under `files`" in note


def test_a_file_that_is_named_outright_goes_in(tmp_path):
    files = {".env": f"HF_TOKEN={TOKEN}", "fixture.json": f'"{ADDRESS}"'}
    content = Content(files=tuple(FileCopy(name, "/app/") for name in files))
    recipe = checked(tmp_path, files, content=content)
    assert TOKEN in recipe.context["files/1"].data.decode()
    assert recipe.notes == ()


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("requirements.txt", f"--index-url {ADDRESS}"),
        ("requirements/gpu.txt", "-i http://user:password@127.0.0.1:8080/simple"),
        ("requirements.txt", f"x @ git+https://{'0a1b' * 10}@git.example.com/x"),
        ("requirements.txt", f"# -i {ADDRESS}"),
        ("requirements.txt", "-i https://me@example.com:Tr0ub4dor@pypi.example.com"),
        ("pyproject.toml", f'url = "{ADDRESS}"'),
        ("settings.yaml", "database: postgres://app:p@ss-Tr0ub4dor@db/app"),
        ("train.py", f'login("{TOKEN}")'),
        ("deploy.py", f'KEY = """{KEY}"""'),
    ],
)
def test_a_password_or_a_token_in_a_file_stops_the_build(tmp_path, name, line):
    said = refusal(tmp_path, {name: f"\n{line}\n"})
    assert f"{name}:2: " in said
    assert "`netrc`" in said
    first, _, rest = line.partition("\n")
    assert name in checked(tmp_path, {name: f"{first}{ALLOW}\n{rest}"}).project
    assert name not in checked(tmp_path, {name: line, ".dockerignore": name}).project


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "cp1252"])
def test_a_password_is_found_however_its_file_is_saved(tmp_path, encoding):
    (tmp_path / "requirements.txt").write_bytes(f"# für\r\n-i {ADDRESS}\r\n".encode(encoding))
    assert "requirements.txt:2: a password in an address" in refusal(tmp_path)


def test_naming_a_list_of_packages_does_not_publish_its_password(tmp_path):
    content = Content(files=(FileCopy("requirements.txt", "/"),))
    said = refusal(tmp_path, {"requirements.txt": f"-i {ADDRESS}"}, content=content, project=None)
    assert "requirements.txt:1" in said


def test_examples_and_variables_are_no_secrets(tmp_path):
    files = {
        "requirements.txt": "-i https://ci:${TOKEN}@a.example\n# https://user:password@host\n"
        "x @ git+ssh://git@a.example/x@v1\ny @ git+https://a.example:8443/y@v1",
        "README.md": f"postgres://user:password@db https://me:<token>@a.example hf_{'x' * 34}",
        "deploy.md": "redis://:myredispassword@redis:6373/",
        "db.py": 'f"mysql://{user}:{password}@{host}"; "ftp://%s:%s@host"; hf_hub_download()',
    }
    assert files.keys() < checked(tmp_path, files).project.keys()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", TOKEN),
        ("HF_TOKEN", "hf_short"),
        ("HUB", TOKEN),
        ("WANDB_API_KEY", "0a1b" * 10),
        ("PGPASSWORD", "Tr0ub4dor"),
        ("PIP_INDEX_URL", ADDRESS),
    ],
)
def test_a_token_in_env_stops_the_build(tmp_path, name, value):
    content = Content(env=((name, value),))
    said = refusal(tmp_path, content=content, project=None)
    assert f"the value of {name} under `env`" in said
    assert "run -e NAME" in said
    checked(tmp_path, {"matrix.yaml": f"{name}: {value}{ALLOW}"}, content=content, project=None)


def test_settings_with_such_names_are_no_tokens(tmp_path):
    env = {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "MAX_TOKENS": "4096", "PAD_TOKEN": "<pad>"}
    env |= {"HF_TOKEN": "", "HF_TOKEN_PATH": "token", "DB_PASSWORD": "/run/secrets/db"}
    recipe = checked(tmp_path, content=Content(env=tuple(env.items())))
    assert b"PAD_TOKEN" in recipe.context["Dockerfile"].data


@pytest.mark.parametrize(
    "changes",
    [
        {"content": Content(steps=(f"curl {ADDRESS}",))},
        {"content": Content(tests=(f"curl {ADDRESS}",))},
        {"content": Content(sources=(SourcePackage("op", env=(("INDEX", ADDRESS),)),))},
        {"service": Service(command=("serve", "--token", TOKEN))},
        {"service": Service(labels=(("source", ADDRESS),))},
    ],
)
def test_so_does_one_anywhere_else_that_an_image_keeps(tmp_path, changes):
    assert "matrix.yaml" in refusal(tmp_path, **changes)
