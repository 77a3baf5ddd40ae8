"""Which of a project's scripts count as its entries, and which is the main one."""

import shlex

import pytest

from imagebuild.probe.entries import Project, find_entries
from tests.support.git import write_files

FILES = dict.fromkeys(["a.py", "b.py", "download.py", "setup.py", "pkg/cli.py", "sub/c.py"], "")
FILES["NOTES.md"] = "python b.py"
FILES["enter.sh"] = 'echo Hello\nexec "$@"'
FILES["run.sh"] = "set -e\npython download.py\ntorchrun --nproc 2 \\\n  b.py\npython a.py"


def mains(folder, files, command="", **project):
    write_files(folder, files)
    entries = find_entries(Project(folder, **project), shlex.split(command), folder)
    return [entry.job.name for entry in entries if entry.is_main]


@pytest.mark.parametrize(
    ("readme", "main"),
    [
        ("```\npython setup.py install\npython download.py\npython b.py\npython a.py\n```", "b.py"),
        ("New: `python a.py`\n\n    $ CUDA_VISIBLE_DEVICES=0 python3 -u ./b.py <input>", "b.py"),
        ("Start it with `python a.py --listen`.", "a.py"),
        ("\ufeffpython gone.py\r\npython a.py \\\r\n --x\r\n", "a.py"),
        ("<!--\npython a.py\n-->\npython b.py  # it's quick", "b.py"),
        ("torchrun --standalone --nproc_per_node=8 -m pkg.cli -- --depth=4", "pkg.cli"),
        ("python -m torch.distributed.launch --nproc_per_node 2 a.py", "a.py"),
        ("uv run --extra gpu streamlit run a.py", "a.py"),
        ("uvicorn pkg.cli:api --host 0.0.0.0", "pkg.cli"),
        ("cd sub && python c.py", "sub/c.py"),
        ("bash run.sh", "b.py"),
        ("./NOTES.md has more\nrun.sh trains\npython a.py", "a.py"),
        ("python -m pytest a.py\npython b.py", "b.py"),
        ("```python\nimport torch\nfrom pkg.cli import (\n  x,\n)\n```\npython a.py", "README"),
    ],
)
def test_the_main_entry_is_the_readmes_first_command(tmp_path, readme, main):
    assert mains(tmp_path, FILES | {"README.md": readme}) == [f"program:{main}"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python b.py", ["program:b.py"]),
        ("sh -c 'cd sub; exec python c.py --port $PORT'", ["program:sub/c.py"]),
        ("gunicorn -k uvicorn.workers.UvicornWorker -b 0.0.0.0:80 b:api", ["program:b"]),
        ("./run.sh", ["program:b.py"]),
        ("python -m misspelt", ["program:misspelt"]),
        ("./enter.sh python b.py", ["program:b.py"]),
        ("tini -- python b.py", ["program:b.py"]),
        ("jupyter lab", []),
        ("bash", ["program:a.py"]),
    ],
)
def test_the_images_command_comes_before_the_readme(tmp_path, command, expected):
    assert mains(tmp_path, FILES | {"README.md": "python a.py"}, command) == expected


def test_without_either_it_is_a_console_script_or_else_a_usual_name(tmp_path):
    files = dict.fromkeys(["app.py", "train.py", "other.py"], "")
    assert mains(tmp_path, files, scripts={"demo": "demo:main"}) == ["script:demo"]
    many = dict.fromkeys(("demo", "demo-a", "demo-b", "demo-c"), "demo:main")
    assert mains(tmp_path, files, scripts=many, modules=["demo"]) == ["script:demo"]
    assert mains(tmp_path, files) == ["program:app.py"]
    (tmp_path / "app.py").unlink()
    assert mains(tmp_path, {}) == ["program:train.py"]
    assert mains(tmp_path, {}, modules=["demo"]) == []
