"""Real packages that need more than they declare work in the image, with nothing else named."""

import pytest

from tests.support.workspace import TORCH_ID

USES = [
    "import git; git.Repo.init('/tmp/repository')",
    "import magic; assert magic.from_buffer(b'%PDF-1.4', mime=True) == 'application/pdf'",
    "import pyaudio; pyaudio.get_portaudio_version()",
    "import stopit",  # which imports pkg_resources
]


@pytest.mark.extended
def test_a_program_a_library_headers_and_pkg_resources_come_by_themselves(workspace):
    pip = ["gitpython", "python-magic", "pyaudio==0.2.14", "stopit==1.1.2"]
    tests = [f'python -c "{code}"' for code in USES] + ["test ! -e /usr/include/portaudio.h"]
    workspace.write(packages={"pip": pip}, tests=tests)
    assert workspace.build()[TORCH_ID]["status"] == "built"
