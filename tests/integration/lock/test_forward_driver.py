"""The lock pins NVIDIA's forward-compatibility driver while the targets need it."""

import json
import re

import pytest

from imagebuild.compat.cuda import toolkit
from imagebuild.compat.forward import forward_packages
from imagebuild.fetch import conda
from imagebuild.probe.elf import ElfFile
from imagebuild.site.settings import load_site


def test_it_follows_the_targets_driver(project):
    libraries = {"nvidia-cudnn-cu13": "9.13.0.50", "nvidia-nccl-cu13": "2.28.9"}
    for name, version in {**toolkit("13.2").wheels, **libraries}.items():
        project.publish(name, version)

    def pinned_for(driver):
        project.write(
            {"framework": "none", "cuda": "13.2"}, targets={"gpus": ["H800"], "driver": driver}
        )
        return [file.version for file in project.image().forward_driver]

    assert pinned_for(580) == []
    assert pinned_for(535) == ["595.45.04"]
    assert pinned_for(550) == ["590.48.01"]
    assert pinned_for(580) == []


@pytest.mark.slow
@pytest.mark.parametrize("package", forward_packages().values(), ids=forward_packages())
def test_the_data_says_what_the_librarys_own_note_says(package, tmp_path):
    conda.install([package.file], tmp_path / "prefix", "/opt/driver", load_site())
    with (tmp_path / f"prefix/cuda-compat/libcuda.so.{package.version}").open("rb") as stream:
        library = ElfFile(stream)
        place = library.section(".note.cuda.fwd_compatibility")
        note = library.read(place.start, len(place))

    assert json.loads(re.search(rb"\{.*\}", note)[0])["driver"] == package.serves
