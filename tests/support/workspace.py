"""A folder with a matrix, as a user has one."""

import json
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

import yaml

from imagebuild.oci.local import StoredImages
from imagebuild.oci.store import Store
from imagebuild.site.settings import Site
from tests.support.cli import imagebuild

TORCH = {"framework": "torch==2.8.0", "cuda": "12.8", "python": "3.12"}
TORCH_ID = "torch2.8.0-cuda12.8-py3.12"


@dataclass
class Workspace:
    """It is also a path: `cwd=workspace` and `workspace / "matrix.lock"` both work."""

    folder: Path
    env: dict = field(default_factory=dict)
    repository: str = field(default_factory=lambda: f"imagebuild-test-{secrets.token_hex(4)}")

    def __fspath__(self):
        return str(self.folder)

    def __truediv__(self, name):
        return self.folder / name

    def write(self, matrix=None, **settings):
        """Write matrix.yaml: the torch cell, with these axes and top-level keys over it."""
        document = {"version": 1, "repository": self.repository, "matrix": TORCH | (matrix or {})}
        text = yaml.safe_dump(document | settings, allow_unicode=True)
        (self.folder / "matrix.yaml").write_text(text, encoding="utf-8")
        return self

    def run(self, *arguments, env=None, **options):
        return imagebuild(*arguments, cwd=self.folder, env=self.env | (env or {}), **options)

    def build(self, *arguments, **options):
        """The result for each image, by id."""
        printed = self.run("build", "--json", *arguments, **options).stdout
        return {result["id"]: result for result in json.loads(printed)["images"]}

    def remove_images(self, engine):
        for image in engine.api.images(name=self.repository):
            for tag in image["RepoTags"] or ():
                if tag.startswith(f"{self.repository}:"):
                    engine.remove_image(tag)
        stored = StoredImages(Store(None), Site())
        for tag in stored.store.folder("tags").glob(quote(f"{self.repository}:", safe="") + "*"):
            stored.remove(unquote(tag.name))
