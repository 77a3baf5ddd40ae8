"""Recognizes credentials: the files that hold them, and passwords and tokens in any text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final
from urllib.parse import unquote

import webencodings

from imagebuild.projects.dockerignore import DockerIgnore

ALLOW_COMMENT: Final = "pragma: allowlist secret"  # as detect-secrets has it
_ALLOWING = re.compile(rf"{ALLOW_COMMENT}|gitleaks:allow")

# In `.dockerignore` syntax, at any depth.
_FILE_NAMES = """
    .env .env.* *.env .envrc
    id_rsa id_dsa id_ecdsa id_ecdsa_sk id_ed25519 id_ed25519_sk *.ppk *.p12 *.pfx .gnupg
    .netrc _netrc .git-credentials .pypirc pypoetry/auth.toml .pgpass .my.cnf .htpasswd
    .docker/config.json .dockercfg containers/auth.json .kube/config kubeconfig gh/hosts.yml
    .aws/credentials .aws/sso .s3cfg .boto rclone.conf .dvc/config.local .databrickscfg
    .config/gcloud application_default_credentials.json client_secret*.json
    .azure/accessTokens.json .azure/msal_token_cache.* .vault-token *.tfstate *.tfstate.backup
    huggingface/token .huggingface/token huggingface/stored_tokens kaggle.json .modal.toml
    .streamlit/secrets.toml
"""
FILE_PATTERNS: Final = tuple(f"**/{name}" for name in _FILE_NAMES.split())
_BY_NAME = DockerIgnore.of(FILE_PATTERNS)
_SAMPLE = re.compile(r"(^|[._-])(example|sample|template|tmpl|dist|defaults?)([._-]|$)")
_KEY_HEADER = r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----"
_CREDENTIAL_FILE = re.compile(
    rf"^{_KEY_HEADER}$"
    rf'|"private_key": *"{_KEY_HEADER}'  # a Google service account
    r"|^ *client-key-data: *[\w+/]{40}"  # a kubeconfig
    r"|^(//\S+:)?_auth(Token)? *= *[\w+/-]{8}",  # an .npmrc
    re.MULTILINE,
)
_CODE_OR_PROSE = (".py", ".ipynb", ".md", ".rst", ".sh")
_PACKAGE_LIST = re.compile(
    r"(requirements|constraints)[^/]*(/[^/]*)?\.(txt|in)$"
    r"|(^|/)(pyproject\.toml|uv\.toml|pylock[^/]*\.toml|[^/]*\.lock|Pipfile|pip\.(conf|ini)"
    r"|setup\.cfg|\.condarc|environment[^/]*\.ya?ml|\.gitmodules)$"
)

# Each is a literal start and the rest, since a search for a literal is many times faster.
_TOKEN_FORMATS = (
    ("a Hugging Face token", "hf_", r"[A-Za-z0-9]{34,40}\b"),
    ("a GitHub token", "gh", r"[pousr]_[A-Za-z0-9]{36}\b"),
    ("a GitHub token", "github_pat_", r"\w{82}\b"),
    ("a GitLab token", "glpat-", r"[\w-]{20,}"),
    ("a PyPI token", "pypi-AgE", r"[\w-]{50,}"),
    ("an AWS key", "AKIA", r"[A-Z2-7]{16}(?![\w+/])"),
    ("an OpenAI key", "sk-", r"[\w-]{20,200}T3BlbkFJ[\w-]{20,}"),
    ("an Anthropic key", "sk-ant-", r"[\w-]{80,}"),
    ("an NVIDIA key", "nvapi-", r"[\w-]{60,}"),
    ("a Slack token", "xox", r"[abp]-[0-9]{10,}-[\w-]{20,}"),
    ("a private key", "-----BEGIN ", r"[A-Z ]*PRIVATE KEY-----(\s|\\n)+[A-Za-z0-9+/]{60}"),
)
_TOKENS = tuple(
    (kind, re.compile(rf"{start}(?<![A-Za-z0-9+]{start}){rest}", re.ASCII))
    for kind, start, rest in _TOKEN_FORMATS
)
_LOGIN = re.compile(r"""://([^\s/:"'`\\]{0,200})(?::([^\s/"'`\\]{1,2000}))?@[\w\[$]""")
_FILLED_IN_LATER = re.compile(r"^\$[A-Za-z_(]|\$?\{.*\}|^<.*>$|^\[.*\]$|^%\w*%?$|^%\(|^[*.…]+$")
_STAND_IN = re.compile(
    r"(my[a-z_-]{0,20}|your|the|some|test|db|proxy)?[_-]?(pass(w(or)?d)?|pwd?|(api|access)?[_-]?(token|key)"
    r"|secret|changeme|bar|x-oauth-basic)([_-]?here)?|your[_-].*",
    re.IGNORECASE,
)
_MADE_UP_TOKEN = re.compile(r"(.)\1{7}|EXAMPLE$")
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|(^|_)PASS|(API|ACCESS|SECRET|PRIVATE|AUTH|LICENSE)_?KEY)$",
    re.IGNORECASE,
)
_PLAIN_SETTING = re.compile(r"|[0-9]{1,5}|true|false|yes|no|on|off|none|empty|/[\w./-]*", re.I)
_SHORTEST_TOKEN = 20
PASSWORD: Final = "a password in an address"


@dataclass(frozen=True)
class Secret:
    """A password or a token in a text."""

    kind: str
    line: int
    value: str = field(repr=False)


def has_credential_name(path: str) -> bool:
    """Return True if a path is one in which a well-known tool keeps credentials."""
    return _BY_NAME.ignores(path) and not _SAMPLE.search(path.rpartition("/")[2])


def starts_as_credential(path: str, head: bytes) -> bool:
    """Return True if a file's first bytes show that it exists to hold a key or a login."""
    return not path.endswith(_CODE_OR_PROSE) and bool(_CREDENTIAL_FILE.search(as_text(head)))


def is_package_list(path: str) -> bool:
    """Return True for a file whose addresses an installer uses, so that none is an example."""
    return bool(_PACKAGE_LIST.search(path))


def as_text(data: bytes) -> str:
    """Return the start of a file as text, or nothing if it is not text."""
    text: str = webencodings.decode(data, webencodings.UTF8)[0]
    if "\0" in text:
        return ""
    return text.replace("\r\n", "\n")


def find_secrets(text: str, *, has_examples: bool = True) -> Iterator[Secret]:
    """Yield the passwords in addresses and the well-known tokens, but for those that are allowed.

    Unless a text `has_examples`, even `password` is a password, outside its comments.
    """
    for match in _LOGIN.finditer(text):
        user, password = match.groups()
        if password is None:
            if has_examples or len(user) < _SHORTEST_TOKEN or not user.isalnum():
                continue
            password = user  # some indexes take a token as the user's name
        line = _line_at(text, match.start())
        if _FILLED_IN_LATER.search(password) or _ALLOWING.search(line):
            continue
        is_example = match[2] == user or _is_stand_in(unquote(password))
        if not (is_example and (has_examples or line.lstrip().startswith("#"))):
            yield Secret(PASSWORD, text.count("\n", 0, match.start()) + 1, password)
    for kind, token in _TOKENS:
        for match in token.finditer(text):
            if _MADE_UP_TOKEN.search(match[0]) and kind != "a private key":
                continue
            if not _ALLOWING.search(_line_at(text, match.start())):
                yield Secret(kind, text.count("\n", 0, match.start()) + 1, match[0])


def is_secret_variable(name: str, value: str) -> bool:
    """Return True if a variable's value is a password or a token, by its name or by its form."""
    if any(find_secrets(value, has_examples=False)):
        return True
    if _PLAIN_SETTING.fullmatch(value) or _FILLED_IN_LATER.search(value):
        return False
    return bool(_SECRET_NAME.search(name))


def allowing_lines(text: str) -> list[str]:
    """Return the lines whose comment says that they may be published."""
    return [line for line in text.split("\n") if _ALLOWING.search(line)]


def _is_stand_in(password: str) -> bool:
    return bool(_STAND_IN.fullmatch(password)) or len(set(password)) == 1


def _line_at(text: str, position: int) -> str:
    end = text.find("\n", position)
    return text[text.rfind("\n", 0, position) + 1 : end if end >= 0 else None]
