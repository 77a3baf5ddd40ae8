"""Reads which modules a project's code imports, and knows the packages of the common ones."""

import ast
import os
import posixpath
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from imagebuild.probe.entries import Project, find_entries
from imagebuild.probe.trials import EXAMPLE, FILE, Job
from imagebuild.scaffold.purposes import other_use
from imagebuild.scaffold.repository import Repository

_MOST_FILES = 3000
_IMPORT = re.compile(r"(?m)^[ \t]*(?:import[ \t]+(\w+)|from[ \t]+(\w+)[\w.]*[ \t]+import\b)")
_CONSOLE_SCRIPT = re.compile(r"""(?m)(?:["']|^\s+)([\w.-]+)\s*=\s*([\w.]+:[\w.]+)""")
# A module's name is no proof of its package's, so `init` adds only these of its own accord.
_OF_THE_SAME_NAME = """
    accelerate addict aiohttp albumentations av click datasets diffusers easydict einops fastapi
    fire flask flax ftfy gradio h5py huggingface_hub imageio ipython jax jinja2 joblib kornia
    librosa lightning lmdb loguru matplotlib natsort networkx nltk numba numpy omegaconf onnx
    onnxruntime optax packaging pandas peft plotly psutil pycocotools pydantic pydub
    pytorch_lightning regex
    requests rich safetensors scipy seaborn sentencepiece shapely six soundfile streamlit tabulate
    tensorboard tensorboardx tensorflow termcolor tiktoken timm toml torch torchaudio torchmetrics
    torchvision tqdm transformers trimesh typer typing_extensions tyro uvicorn wandb yacs
"""
_OF_ANOTHER_NAME = {
    "absl": "absl-py",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python",
    "dotenv": "python-dotenv",
    "hydra": "hydra-core",
    "open_clip": "open-clip-torch",
    "paddle": "paddlepaddle",
    "pil": "pillow",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
_AFFIXES = re.compile(
    r"^(python-|py-?|openai-)|-(python|py|gpu|cpu|headless|contrib|simd|cuda\w*)\b"
)


@dataclass(frozen=True)
class Imports:
    """The modules from outside a project that its code imports."""

    main: dict[str, str]  # at the top of its main entries, each with a file that does so
    other: dict[str, str]  # at the top of its other entries
    anywhere: Counter[str]  # by the number of files, without tests and examples


def read_imports(repository: Repository, command: Sequence[str]) -> Imports:
    """Return what a project imports. Its entries are those that verification will try."""
    folder = repository.folder
    modules = []
    for path in repository.files:
        if match := re.match(r"(?:src/)?(\w+)(\.py$|/.*\.py$)", path):
            modules.append(match[1])
    project = Project(folder, console_scripts(repository), sorted(set(modules)))
    main: dict[str, str] = {}
    other: dict[str, str] = {}
    for entry in find_entries(project, command, folder):
        # A console script that does not load is a fault, whichever entry is the main one.
        is_main = entry.is_main or entry.job.target in project.scripts.values()
        for module, file in _imports_of(entry.job, folder):
            (main if is_main else other).setdefault(module, os.path.relpath(file, folder))
    anywhere: Counter[str] = Counter()
    code = [each for each in repository.files if each.endswith(".py") and not other_use(each)]
    for path in code[:_MOST_FILES]:
        anywhere.update({"".join(names) for names in _IMPORT.findall(repository.text(path))})
    for module in project.modules:
        del anywhere[module]
    return Imports(main, other, anywhere)


def console_scripts(repository: Repository) -> dict[str, str]:
    """Return the function of each program that the project installs."""
    scripts: dict[str, str] = {}
    for name in ("setup.py", "setup.cfg"):
        scripts |= dict(
            _CONSOLE_SCRIPT.findall(repository.text(name).partition("console_scripts")[2])
        )
    for key in ("tool.poetry.scripts", "project.scripts"):
        table = repository.setting(key)
        if isinstance(table, dict):
            scripts |= {name: str(target).partition(" ")[0] for name, target in table.items()}
    return scripts


def usual_package(module: str) -> str:
    """Return the package of a well-known module, or nothing."""
    if module.lower() in _OF_THE_SAME_NAME.split():
        return canonicalize_name(module)
    return _OF_ANOTHER_NAME.get(module.lower(), "")


def gives(package: str, module: str) -> bool:
    """Return True if a package seems to have a module, to judge by their names."""
    name = canonicalize_name(package)
    wanted = {canonicalize_name(module), usual_package(module)} - {""}
    return name in wanted or _AFFIXES.sub("", name) in {_AFFIXES.sub("", e) for e in wanted}


def _imports_of(job: Job, folder: Path) -> Iterator[tuple[str, Path]]:
    """Yield what an entry imports from outside, following the project's own modules."""
    roots = [*map(Path, job.path), folder, folder / "src"]
    if job.kind == FILE:
        waiting = [Path(job.target)]
    elif job.kind == EXAMPLE:
        waiting = []
        for name in _names(_statements(job.target.encode()), ""):
            waiting += _files_of(name, roots)
    else:
        module = job.target.partition(":")[0]
        waiting = _files_of(f"{module}.__main__" if module == job.target else module, roots)
    seen: set[Path] = set()
    for path in waiting:  # which grows
        if path in seen or len(seen) > _MOST_FILES:
            continue
        seen.add(path)
        root = next((each for each in roots if path.is_relative_to(each)), path.parent)
        try:
            statements = _statements(path.read_bytes())
        except OSError:
            continue
        for name in _names(statements, ".".join(path.parent.relative_to(root).parts)):
            top = name.partition(".")[0]
            waiting += _files_of(name, roots)
            if top and top not in sys.stdlib_module_names and not _is_own(top, roots):
                yield top, path


def _statements(source: bytes) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def _names(statements: Sequence[ast.stmt], package: str) -> Iterator[str]:
    """Yield the dotted names that a module imports whenever it is loaded."""
    for node in statements:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name
        elif isinstance(node, ast.ImportFrom):
            parts = []
            if node.level:
                parts = package.split(".")
                del parts[len(parts) - node.level + 1 :]
            for alias in node.names:
                yield ".".join(filter(None, (*parts, node.module, alias.name)))


def _files_of(name: str, roots: Sequence[Path]) -> list[Path]:
    """Return the project's files that run when a dotted name is imported."""
    parts = name.split(".")
    for root in roots:
        files: list[str] = []
        for depth in range(1, len(parts) + 1):
            stem = posixpath.join(root, *parts[:depth])
            files += filter(os.path.isfile, (f"{stem}.py", f"{stem}/__init__.py"))
        if files:
            return list(map(Path, files))
    return []


def _is_own(module: str, roots: Sequence[Path]) -> bool:
    # A folder of data, such as `datasets` or `wandb`, hides no installed package.
    if _files_of(module, roots):
        return True
    return not usual_package(module) and any(os.path.isdir(root / module) for root in roots)  # noqa: PTH112
