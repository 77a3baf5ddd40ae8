"""The entries of `files` that are not beside the matrix."""

import pytest
from huggingface_hub import hf_hub_url, parse_hf_uri
from huggingface_hub.file_download import repo_folder_name

from imagebuild.fetch.hub import file_path
from imagebuild.model.downloads import HubRepository


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("source: hf://acme/tiny/config.json", "name the files that you want under `include`"),
        ("source: hf://acme/tiny@../x", "perhaps with @REVISION"),
        ("source: hf://acme/tiny, chmod: 755", "`chmod` goes only with an address"),
        ("source: 'https://a.example/b'", "'destination' is missing"),
        ("source: 'https://a.example/', destination: /x/", "no file's name"),
        ("source: 'https://a.example/b', destination: /x, include: a", "goes only with a source"),
        ("source: 'https://a.example/b', destination: /x, checksum: 'md5:1'", "64 hexadecimal"),
        ("source: 'https://a.example/b', destination: /x, chmod: +x", "such as 755"),
        ("source: 'https://me:hunter2@a.example/b', destination: /x", "credentials belong"),
        ("source: 's3://bucket/b', destination: /x", "starts with https://"),
        ("image: a:1, source: /bin/*, destination: /x", "with no pattern"),
        ("image: a:1, source: bin, destination: /x", "absolute path"),
        ("image: A B, source: /bin, destination: /x", "not an image reference"),
        ("from: a:1, source: /bin, destination: /x", "name another image as `image`"),
    ],
)
def test_a_wrong_entry_is_refused_with_its_line(refusal, entry, words):
    message = refusal(
        f"files: [{{{entry}}}]\nmatrix: {{framework: none, cuda: 12.8, python: 3.12}}"
    )
    assert "matrix.yaml:1: " in message
    assert words in message
    assert "hunter2" not in message


@pytest.mark.parametrize("address", ["hf://a/b.c@v1", "hf://datasets/a/b@refs/pr/1", "hf://a/b"])
def test_a_repository_is_named_as_the_client_names_it(address):
    ours, theirs = HubRepository.parse(address), parse_hf_uri(address)
    assert ours == (theirs.type, theirs.id, theirs.revision or "main")
    assert ours.cache_folder == repo_folder_name(repo_id=theirs.id, repo_type=theirs.type)
    url = hf_hub_url(theirs.id, "a b/c#", repo_type=theirs.type, revision="1", endpoint="x")
    assert url == f"x/{file_path(ours, '1', 'a b/c#')}"
