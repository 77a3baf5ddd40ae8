from pathlib import Path
from typing import TYPE_CHECKING

import typer

from imagebuild.cli.options import AsJson, MatrixFile
from imagebuild.cli.output import finding_lines, print_json, print_table
from imagebuild.cli.runtime_options import HostFile
from imagebuild.model.cell import DEFAULT_MATRIX

if TYPE_CHECKING:
    from imagebuild.run.fitness import HostFit
    from imagebuild.run.host import Host


def command(
    host_file: HostFile = None, as_json: AsJson = False, file: MatrixFile = DEFAULT_MATRIX
) -> None:
    """Describe and check this host, and say which images of the matrix it can run.

    It needs no engine and no root. It exits with 1 if the host's GPUs cannot work.

    \b
    Examples:
      imagebuild doctor
      srun --gres=gpu:1 imagebuild doctor --json > node.json
      imagebuild doctor --host node.json
    """
    from imagebuild.model.finding import errors_among
    from imagebuild.run.diagnosis import diagnose
    from imagebuild.run.host import read_host
    from imagebuild.run.profile import as_profile, read_profile

    host = read_profile(host_file) if host_file else read_host()
    topics = diagnose(host)
    findings = tuple(dict.fromkeys(topic.finding for topic in topics if topic.finding))
    images = _images(host, file)
    if as_json:
        conclusions = {
            "findings": [finding.as_json() for finding in findings],
            "images": [image.as_json() for image in images],
        }
        print_json(as_profile(host) | conclusions)
    else:
        print_table(["Topic", "Status", "Found"], [(t.name, t.status, t.summary) for t in topics])
        for finding in findings:
            print(f"\n{finding_lines(finding)}")
        if images:
            print()
            print_table(["Image", "Here", "Why"], [(i.id, i.verdict, i.reason) for i in images])
    if errors_among(findings):
        raise typer.Exit(1)


def _images(host: "Host", file: Path) -> list["HostFit"]:
    from imagebuild.run.naming import has_matrix

    if not has_matrix(file):
        return []
    from imagebuild.matrix.expand import load_matrix
    from imagebuild.matrix.plan import judge_matrix
    from imagebuild.run.fitness import judge_for_host

    return judge_for_host(host, judge_matrix(load_matrix(file)))
