from imagebuild import Project
from imagebuild.build.disk import disk_needed
from imagebuild.model.sizes import GIB
from imagebuild.model.stack import Platform
from imagebuild.scaffold.ci import MOST_JOBS, gitlab_jobs, guess_jobs, plan_jobs
from tests.support.recipes import made_up_recipe
from tests.support.workspace import TORCH_ID, Workspace

PYTHONS = ("3.10", "3.11", "3.12")


def test_images_that_share_layers_share_a_job():
    recipes = [made_up_recipe(cuda=c, python=p) for p in PYTHONS for c in ("11.8", "12.8")]
    jobs = plan_jobs(recipes, 100 * GIB)
    cudas = sorted([cell.cuda for cell in job.cells] for job in jobs)
    assert cudas == [["11.8"] * 3, ["12.8"] * 3]


def test_each_job_fits_the_budget():
    recipes = [made_up_recipe(python=python) for python in PYTHONS]
    budget = disk_needed(recipes[:2])
    jobs = plan_jobs(recipes, budget)
    assert [len(job.cells) for job in jobs] == [2, 1]
    assert all(job.disk <= budget and not job.free for job in jobs)


def test_arm64_goes_to_an_arm_runner():
    recipes = [made_up_recipe(platform=platform) for platform in Platform]
    jobs = [job.as_json() for job in plan_jobs(recipes, 100 * GIB)]
    assert [(job["images"], job["runner"]) for job in jobs] == [
        ("torch2.8.0-cuda12.8-py3.12", "ubuntu-24.04"),
        ("torch2.8.0-cuda12.8-py3.12-arm64", "ubuntu-24.04-arm"),
    ]


def test_too_many_jobs_are_joined_and_free_their_images():
    recipes = [made_up_recipe(name=f"n{n}", platform=p) for n in range(255) for p in Platform]
    budget = disk_needed(recipes[:1])
    jobs = plan_jobs(recipes, budget)
    assert len(jobs) <= MOST_JOBS
    assert sorted(c.id for job in jobs for c in job.cells) == sorted(r.id for r in recipes)
    for job in jobs:
        assert len({cell.platform for cell in job.cells}) == 1
        assert job.free == (len(job.cells) > 1)


def test_with_no_lock_the_axes_say_what_is_shared():
    cells = [made_up_recipe(cuda=c, python=p).cell for p in PYTHONS for c in ("11.8", "12.8")]
    jobs = guess_jobs(cells, 100 * GIB)
    assert [[cell.cuda for cell in job.cells] for job in jobs] == [["11.8"] * 3, ["12.8"] * 3]
    assert len(guess_jobs(cells, 13 * GIB)) == 6


def test_no_images_give_no_jobs():
    assert plan_jobs([], GIB) == []


def test_a_job_builds_with_no_engine_unless_a_template_needs_a_builder(tmp_path):
    (tmp_path / "blocks.j2").write_text("")
    for settings, engine in (({}, "none"), ({"templates": "blocks.j2"}, "docker")):
        Workspace(tmp_path).write(**settings)
        [job] = Project.load(tmp_path / "matrix.yaml").jobs()
        assert job.as_json()["engine"] == engine
        assert gitlab_jobs([job])[f"build {TORCH_ID}"]["variables"]["ENGINE"] == engine
