"""Where a model's files go, and what its pins count in."""

from dataclasses import replace

from imagebuild.model.cell import Content
from imagebuild.model.downloads import Download, LockedDownload, Origin, OriginKind, PinnedFile
from imagebuild.model.steps import AddDownload
from tests.unit.render.test_recipes import TORCH, dockerfile, varied


def pinned(revision, *sizes, digit="a"):
    files = (PinnedFile(f"part{n}", digit * 64, size) for n, size in enumerate(sizes))
    origin = Origin(OriginKind.HUB, f"hf://acme/tiny@{revision}")
    return LockedDownload(origin, digit * 40, tuple(files))


def with_models(*pins, destination="", env=()):
    content = Content(downloads=tuple(Download(pin.origin, destination) for pin in pins), env=env)
    recipe = varied(locked=replace(TORCH.locked, downloads=pins), content=content)
    return recipe, [step for step in recipe.steps if isinstance(step, AddDownload)]


def test_a_large_model_is_split_into_layers_that_registries_take():
    _, steps = with_models(pinned("main", *(n * 10**9 for n in (4, 4, 4, 20, 1))))
    sizes = [[file.size // 10**9 for file in step.download.files] for step in steps]
    assert sizes == [[4, 4], [4], [20], [1]]
    assert len({step.stage for step in steps}) == 4


def test_code_that_names_no_revision_gets_the_pinned_one():
    assert with_models(pinned("v1", 1))[1][0].refs == ("refs/main", "refs/v1")
    _, steps = with_models(pinned("main", 1), pinned("v1", 1, digit="b"))
    assert [step.refs for step in steps] == [("refs/main",), ("refs/v1",)]


def test_only_a_model_in_the_cache_sets_the_variables_and_the_users_own_win():
    assert "HF_HUB" not in dockerfile(with_models(pinned("main", 1), destination="/m")[0])
    env = (("HF_HUB_CACHE", "/hub"), ("HF_HUB_OFFLINE", "0"))
    recipe, [step] = with_models(pinned("main", 1), env=env)
    assert step.destination == "/hub/models--acme--tiny"
    assert "HF_HUB_OFFLINE=1" not in dockerfile(recipe)


def test_another_commit_is_another_recipe():
    one, other = (with_models(pinned("main", 1, digit=digit))[0] for digit in "ab")
    assert one.hash != other.hash
    assert {part for part, _ in one.claims.inputs.items() - other.claims.inputs.items()} == {
        "downloads"
    }
