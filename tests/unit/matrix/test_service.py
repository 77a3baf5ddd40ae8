import pytest
import yaml

from imagebuild.launchers import launcher_files
from imagebuild.launchers.launch import Launch
from imagebuild.model.claims import Claims, from_labels, to_labels
from imagebuild.model.service import HealthCheck, Service
from tests.support.recipes import STACK

SERVER = Service(("serve",), "app", "/app", ("8000", "53/udp"), HealthCheck(("true",), 10, 0, 95))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("python -m app --name 'a b'", ("python", "-m", "app", "--name", "a b")),
        ("[serve, --port, 8000, $HOME]", ("serve", "--port", "8000", "$HOME")),
        ("serve --port $PORT", ("sh", "-c", "serve --port $PORT")),
    ],
)
def test_a_command_gets_a_shell_only_if_it_needs_one(load, text, words):
    assert load(f"command: {text}").cells[0].service.command == words


def test_an_override_adds_ports_and_labels_and_replaces_the_rest(load):
    (cell,) = load("""
        ports: 8000/tcp
        user: app
        labels: [team=ml]
        healthcheck: {test: [CMD-SHELL, curl -f localhost], interval: 1m30s}
        overrides: [{select: "*", ports: [9000], user: 1000, labels: {tier: gold}}]
    """).cells
    health, labels = (
        HealthCheck(("sh", "-c", "curl -f localhost"), 90),
        (("team", "ml"), ("tier", "gold")),
    )
    assert cell.service == Service((), "1000", "", ("8000", "9000"), health, labels)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("ports: ['80:8000']", "not a port in the container"),
        ("user: a b", "not a user"),
        ("working_dir: app", "absolute path"),
        ("labels: {imagebuild.id: x}", "imagebuild's own"),
        ("healthcheck: {test: x, interval: soon}", "not a time"),
        ("project: missing", "there is no folder"),
        ("project: {path: ., destinaton: /x}", "destination"),
        (f"tests: [{'a' * 66_000}]", "longer than a Dockerfile's line"),
        (f"steps: {['true'] * 130}", "each step is a layer"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_value_is_refused_with_its_line(refusal, text, said):
    assert "matrix.yaml:1" in refusal(text)
    assert said in refusal(text)


def test_a_revision_in_a_message_is_not_taken_for_a_login(refusal):
    address = "git+https://example.com/a/b.git@0123abc"
    assert address in refusal(f"packages: {{source: ['{address}']}}")


def test_the_labels_carry_the_service():
    assert from_labels(to_labels(Claims("x", STACK, service=SERVER))).service == SERVER


def documents(runtime):
    (file,) = launcher_files(runtime, Launch("ml:x", "x", service=SERVER)).values()
    return list(yaml.safe_load_all(file.data))


def test_compose_serves_a_server_as_its_own_user_on_its_ports():
    service = documents("compose")[0]["services"]["main"]
    assert service["ports"] == ["8000:8000", "53:53/udp"]
    assert [volume["type"] for volume in service["volumes"]] == ["volume"]  # for its caches
    assert not service.keys() & {"user", "working_dir", "command"}


def test_kubernetes_serves_a_server_with_a_deployment_a_service_and_probes():
    deployment, service = documents("kubernetes")
    template = deployment["spec"]["template"]
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    (container,) = template["spec"]["containers"]
    assert container["startupProbe"]["failureThreshold"] == 13
    assert container["readinessProbe"]["exec"] == {"command": ["true"]}
