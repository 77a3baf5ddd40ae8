"""Lists a revision's files with Hugging Face's client. It reads a question and prints an answer.

It is a program of its own, since that client takes its network settings from the environment.
"""

import json
import re
import sys
from typing import Any

from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

_SHA256 = re.compile(r"[0-9a-f]{64}")
_SMALL = 1 << 20


def list_files(question: dict[str, Any]) -> dict[str, Any]:
    """Return the commit, all its paths, and the wanted files with the hashes that the hub has."""
    name, kind, endpoint = question["name"], question["kind"], question["endpoint"]
    headers = question["headers"]
    api = HfApi(endpoint=endpoint, token=False, headers=headers)
    commit = api.repo_info(name, repo_type=kind, revision=question["revision"]).sha
    tree = api.list_repo_tree(name, repo_type=kind, revision=commit, recursive=True)
    present = [each for each in tree if isinstance(each, RepoFile)]
    wanted = filter_repo_objects(
        present,
        allow_patterns=question["include"] or None,
        ignore_patterns=question["exclude"] or None,
        key=lambda file: file.path,
    )
    files = []
    for file in wanted:
        sha256 = file.lfs.sha256 if file.lfs else ""
        if file.size > _SMALL and not _SHA256.fullmatch(sha256):  # some mirrors list no hashes
            url = hf_hub_url(name, file.path, repo_type=kind, revision=commit, endpoint=endpoint)
            sha256 = get_hf_file_metadata(url, token=False, headers=headers).etag or ""
        if not _SHA256.fullmatch(sha256):
            sha256 = ""
        files.append({"path": file.path, "size": file.size, "sha256": sha256})
    paths = [file.path for file in present]
    unmatched = []
    for pattern in question["include"]:
        if not any(filter_repo_objects(paths, allow_patterns=pattern)):
            unmatched.append(pattern)
    return {"commit": commit, "paths": paths, "files": files, "unmatched": unmatched}


def main() -> None:
    """Answer the question on standard input. No error's text is shown: it may hold an address."""
    try:
        answer = list_files(json.load(sys.stdin))
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", 0)
        answer = {"error": type(error).__name__, "status": status}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
