"""What `init` takes from a project's Dockerfile, and what it lists as not taken."""

import pytest

from imagebuild.scaffold.dockerfile import choose_dockerfile
from imagebuild.scaffold.repository import Repository
from imagebuild.scaffold.service import carry_over
from imagebuild.scaffold.system_packages import debian_packages
from tests.support.git import write_files

CODE = {"requirements.txt": "six", "serve.py": "", "app/main.py": "", "bin/tool": ""}


@pytest.fixture
def read(tmp_path):
    def read(text, **more):
        write_files(tmp_path, {**CODE, "Dockerfile": text, **more})
        dockerfile, _ = choose_dockerfile(Repository(tmp_path))
        return dockerfile.installs, carry_over(dockerfile, ["uvicorn"])

    return read


@pytest.mark.parametrize(
    ("text", "python", "cuda", "release"),
    [
        ("ARG V=12.2.2\nFROM nvidia/cuda:${V}-runtime-ubuntu22.04", None, "12.2", None),
        ("from pytorch/pytorch:2.5.1-cuda12.1-cudnn9-devel", None, "12.1", "torch==2.5.1"),
        ("FROM --platform=linux/amd64 python:${V:-3.10}-slim AS x", "3.10", None, None),
        ("FROM nvcr.io/nvidia/pytorch:24.01-py3", None, None, None),
        ("FROM acme/base:th2.6.0-cu124-attn2.7.4-devel", None, "12.4", "torch==2.6.0"),
        ("FROM acme/base:py311-torch2.3.1", "3.11", None, "torch==2.3.1"),
        ("FROM ubuntu\nENV V 3.9\nRUN apt-get install -y python$V-dev", "3.9", None, None),
        (
            "FROM x\nRUN conda install -y python=3.8 pytorch=1.13 pytorch-cuda=11.7",
            "3.8",
            "11.7",
            "torch==1.13.*",
        ),
        (
            "FROM x\nRUN python3.11 -m pip install torch==2.1.0+cu118",
            "3.11",
            "11.8",
            "torch==2.1.0",
        ),
    ],
)
def test_the_versions_come_from_the_base_and_the_commands(read, text, python, cuda, release):
    hints = read(text)[0].hints
    assert [each and each.value for each in vars(hints).values()] == [python, cuda, release]


def test_packages_are_taken_and_every_other_line_is_listed(read):
    installs, service = read(
        """FROM ubuntu:22.04
ARG FLASH=false
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y \\
    # a comment inside
    ffmpeg git=1:2.34 > /dev/null && rm -rf /var/lib/apt/lists/*
COPY requirements.txt /tmp/r.txt
RUN --mount=type=cache,target=/x pip install -U pip -r /tmp/r.txt "numpy<2" 'a[b]>=1'
RUN if [ "$FLASH" = true ]; then pip install flash-attn; fi
RUN <<EOF
pip install einops
make install
EOF
RUN pip install --extra-index-url https://packages.example.com/simple internal
ADD https://example.com/model.bin /models/
RUN git clone https://example.com/other.git && cd other && pip install -r requirements.txt .
"""
    )
    assert installs.system == ["ffmpeg", "git=1:2.34"]
    assert installs.files == ["requirements.txt"]
    assert installs.packages == ["numpy<2", "a[b]>=1", "einops"]
    assert not installs.installs_project
    assert sorted(service.unread) == [8, 9, 13, 14, 15]
    assert service.unread[9] == "RUN make install"


def test_only_the_stages_that_reach_the_program_count(read):
    installs, service = read(
        """FROM node:20 AS web
RUN apt-get install -y chromium
FROM python:3.11 AS builder
RUN apt-get install -y libpq-dev vim && pip install psycopg2
FROM python:3.11-slim AS runtime
COPY --from=builder /opt/venv /opt/venv
COPY . /srv
CMD ["/opt/venv/bin/python", "/srv/serve.py"]
FROM runtime AS test
RUN pip install pytest
CMD pytest
"""
    )
    assert (installs.packages, installs.system) == (["psycopg2"], ["libpq-dev"])
    assert service.command == "python /app/serve.py"


def test_variables_are_mapped_to_the_images_paths_or_left_out(read):
    _, service = read(
        """FROM x
WORKDIR /srv/code
COPY . .
ENV ROOT=/srv/code TITLE="a b" DEBIAN_FRONTEND=noninteractive WITH_OPS=1
ENV PYTHONPATH=$ROOT/app:$PYTHONPATH PATH="/opt/conda/bin:${ROOT}/bin:$PATH"
ENV MODELS=/models LD_PRELOAD=/usr/local/lib/libfast.so
ENV API_TOKEN=a8f3k2m9x7q1w5e4
EXPOSE 8000/tcp 53/udp
""",
        **{"setup.py": "import os\nos.getenv('WITH_OPS')"},
    )
    assert service.env == {
        "ROOT": "/app",
        "TITLE": "a b",
        "WITH_OPS": "1",
        "PYTHONPATH": "/app/app",
        "PATH": "/app/bin:$PATH",
    }
    assert service.build_env == {"WITH_OPS": "1"}
    assert service.unread == {6: "ENV MODELS LD_PRELOAD", 7: "ENV API_TOKEN"}
    assert service.ports == ["8000", "53/udp"]


@pytest.mark.parametrize(
    ("lines", "command"),
    [
        (
            'ENTRYPOINT ["python3.10", "serve.py"]\nCMD ["--name", "a b"]',
            "python serve.py --name 'a b'",
        ),
        ('CMD /bin/bash -c "uv run serve.py $ARGS"', "python serve.py $ARGS"),
        ("CMD uvicorn app.main:api --port ${PORT:-80}", "uvicorn app.main:api --port ${PORT:-80}"),
        ('CMD ["conda", "run", "-n", "x", "python", "serve.py"]', "python serve.py"),
        ('CMD ["/srv/good.sh"]', "bash /app/good.sh"),
        ('CMD ["/bin/bash"]', ""),
        ('CMD ["./bad.sh"]', None),
        ('ENTRYPOINT ["/made-by-a-step.sh"]', None),
        ("CMD gunicorn app:api", None),
        ("CMD python serve.py --model /models/a.bin", None),
        ("ENV MODEL=/models/a.bin\nCMD python serve.py $MODEL", None),
    ],
)
def test_a_command_is_carried_over_only_if_it_can_work(read, lines, command):
    scripts = {"good.sh": "#!/bin/sh\npython serve.py", "bad.sh": ". /opt/venv/bin/activate"}
    _, service = read(f"FROM x\nWORKDIR /srv\nCOPY . .\n{lines}", **scripts)
    assert service.command == (command or "")
    assert any(text.startswith(("CMD", "ENTRY")) for text in service.unread.values()) == (
        command is None
    )


def test_a_service_that_starts_in_a_subfolder_keeps_it_and_its_health_check(read):
    _, service = read(
        "FROM x\nCOPY app/ /code/\nWORKDIR /code\nCMD python main.py\n"
        "HEALTHCHECK --start-period=2m CMD python main.py --ping || exit 1"
    )
    assert (service.working_dir, service.command) == ("/app/app", "python main.py")
    assert service.healthcheck == {"test": "python main.py --ping || exit 1", "start_period": "2m"}


def test_the_dockerfile_for_the_program_on_a_gpu_is_chosen(tmp_path):
    others = [
        "docs/Dockerfile",
        "docker/Dockerfile.rocm",
        "Dockerfile.ci",
        "Dockerfile",
        "web/Dockerfile",
    ]
    write_files(tmp_path, dict.fromkeys([*others, "docker/gpu.Dockerfile"], "FROM ubuntu"))
    chosen, unread = choose_dockerfile(Repository(tmp_path))
    assert (chosen.path, sorted(unread)) == ("docker/gpu.Dockerfile", sorted(others))


@pytest.mark.parametrize("text", ["FROM rocm/pytorch:latest", "FROM node:20", "", "\0 ' \\"])
def test_a_dockerfile_for_something_else_is_not_taken(tmp_path, text):
    write_files(tmp_path, {"Dockerfile": text})
    chosen, unread = choose_dockerfile(Repository(tmp_path))
    assert (chosen, list(unread)) == (None, ["Dockerfile"])


def test_system_packages_are_those_that_the_base_has_and_the_image_lacks():
    names = [
        "git=1:2.34",
        "libglib2.0-0t64",
        "python3-pip",
        "libcudnn8",
        "libjpeg-turbo8",
        "leptonica-devel",
    ]
    assert debian_packages(names) == (
        ["git", "libglib2.0-0", "libleptonica-dev"],
        ["libjpeg-turbo8"],
    )


def test_the_repositorys_own_lists_and_scripts_are_followed(read):
    files = {"os.txt": "# tools\ngit\nsox", "install.sh": "set -e\npip install einops"}
    installs, service = read(
        "FROM x\nCOPY . .\nRUN apt-get install $(cat os.txt) && ./install.sh\n"
        "COPY --from=other/image /usr/local/bin/ffmpeg /usr/local/bin/",
        **files,
    )
    assert (installs.system, installs.packages) == (["git", "sox", "ffmpeg"], ["einops"])
    assert not service.unread
