import json
import shlex

import pytest
from typer.testing import CliRunner

from imagebuild.cli.app import create_app
from imagebuild.cli.describe import show_dropped, show_images
from imagebuild.model.errors import InputError
from tests.support.cli import imagebuild


def check(line):
    arguments = ["check", *shlex.split(line)]
    return CliRunner().invoke(create_app(arguments), arguments, catch_exceptions=False)


def test_a_refusal_as_json():
    line = "--framework torch==1.13.1 --cuda 11.7 --python 3.10 --gpu H800 --json"
    answer = json.loads(imagebuild("check", *line.split(), status=1).stdout)
    assert (answer["id"], answer["verdict"]) == ("torch1.13.1-cuda11.7-py3.10", "refused")
    assert [finding["cause"] for finding in answer["findings"]] == ["gpu-arch-unsupported"]
    assert [(n["version"], n["cuda"], n["verdict"]) for n in answer["nearest"]] == [
        ("2.1.0", "12.1", "ok")
    ]


def test_other_spellings_and_open_axes():
    result = check("--framework 'PyTorch 2.8' --cuda cu128 --python py312 --gpu A100,H800")
    assert (result.exit_code, result.stdout.splitlines()[0]) == (
        0,
        "torch2.8.0-cuda12.8-py3.12: ok",
    )
    assert "cuda12.6-py3.12: ok" in check("--framework torch==2.8.0+cu126").stdout
    assert "cuda12.6-py3.12: ok" in check("--framework torch==2.14.1 --cuda 12.x").stdout
    based = check("--framework torch --base nvidia/cuda:12.4.1-base-ubuntu22.04")
    assert "torch2.6.0-cuda12.4-py3.12: ok" in based.stdout


def test_a_host_profile_gives_the_gpus_and_the_driver(tmp_path):
    host = {"format": 1, "driver": "535.104.05", "gpus": [{"index": 0, "name": "H800"}]}
    (tmp_path / "host.json").write_text(json.dumps(host))
    result = check(f"--framework torch==1.13.1 --cuda 11.7 --host {tmp_path / 'host.json'}")
    assert (result.exit_code, "no code for the H800 (sm_90)" in result.stdout) == (1, True)


def test_an_unknown_release_is_no_failure():
    result = check("--framework torch==9.0 --json")
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (0, "unknown")


@pytest.mark.parametrize("option", ["--cuda twelve", "--gpu Voodoo", "--addon x", "--driver 12.2"])
def test_bad_values_are_input_errors(option):
    with pytest.raises(InputError, match=option.split()[1]):
        check(f"--framework torch {option}")


def test_hundreds_of_dropped_cells_take_a_screen(judged, capsys):
    everything = [
        judged(f"torch 2.{minor}.0", cuda, f"3.{python}")
        for minor in range(14)
        for cuda in ("11.8", "12.1", "12.8", "13.0")
        for python in range(7, 15)
    ]
    dropped = [judgement for judgement in everything if judgement.verdict == "refused"]
    show_dropped(dropped)
    text = capsys.readouterr().out
    assert len(dropped) > 250
    assert len(text.splitlines()) < 55
    assert "Nearest to the first: " in text
    show_dropped(dropped, everything=True)
    text = capsys.readouterr().out
    assert all(judgement.cell.id in text for judgement in dropped)


def test_a_warning_is_shown_once_for_all_its_images(judged, capsys):
    show_images([judged("torch 2.8.0", "12.8", f"3.1{n}", driver="535") for n in range(3)])
    assert capsys.readouterr().out.count("minor-version mode") == 1
