"""A page of links is read about as often for many wheels as for few."""

from imagebuild.fetch import index
from imagebuild.site.settings import load_site
from tests.support.wheels import make_wheel


def test_locking_and_finding_the_files_are_linear(project, other, monkeypatch):
    parsed = []
    name_link = index._named_by_address
    monkeypatch.setattr(index, "_named_by_address", lambda *a: parsed.append(1) or name_link(*a))
    monkeypatch.setattr(index, "_RECENT_SECONDS", 10**12)

    def links_parsed(count, folder, address):
        names = [f"part{number}" for number in range(count)]
        for name in names:
            make_wheel(folder, name, "1.0")
        parsed.clear()
        image = project.require("\n".join([f"-f {address}", *names])).image(upgrade=True)
        ours = [wheel for wheel in image.wheels if wheel.name in names]
        assert len({index.file_url(wheel, load_site()) for wheel in ours}) == count
        return len(parsed)

    for place in (
        (project.workspace / "wheels", "wheels"),
        (other.folder, f"{other.url}index.html"),
    ):
        few, many = links_parsed(10, *place), links_parsed(40, *place)
        assert many < 5 * few
