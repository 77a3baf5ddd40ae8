"""The script given to `python -c`. It unpacks the probe and runs it on the framework's Python.

The first Python on the PATH may be an old one with no framework, so this avoids newer features.
"""

import base64
import os
import subprocess
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    archive = Path(tempfile.mkdtemp(), "probe.zip")
    archive.write_bytes(base64.b64decode(os.environ.pop("IMAGEBUILD_PROBE")))
    pythons = [sys.executable]
    for folder in os.get_exec_path():
        if not os.access(folder, os.R_OK):
            continue
        for pattern in ("python", "python3", "python3.[0-9]", "python3.[0-9][0-9]"):
            for path in sorted(Path(folder).glob(pattern)):
                if os.access(str(path), os.X_OK):
                    pythons.append(str(path))
    with_framework = (
        python
        for python in pythons
        if subprocess.call([python, str(archive), "--detect"], stderr=subprocess.DEVNULL) == 0
    )
    python = next(with_framework, sys.executable)
    os.execv(python, [python, str(archive)])
