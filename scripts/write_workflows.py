"""Write this repository's image workflows from the templates that `init --ci github` uses."""

from pathlib import Path

from imagebuild.scaffold.ci import workflow_files
from imagebuild.util.files import write_atomically

for path, text in workflow_files("matrix.yaml", source=".").items():
    write_atomically(Path(__file__).parents[1] / path, text)
