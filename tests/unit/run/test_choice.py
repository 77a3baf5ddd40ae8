from dataclasses import replace

import pytest

from imagebuild.model.errors import FailedError
from imagebuild.model.report import Check, Report, Status
from imagebuild.run.host import Host, parse_listing
from imagebuild.run.search import FoundImage, choose_image
from tests.support.hosts import H800, MIDDLE, NEW, OLD, RTX_5090, V100, torch_claims


def host(text):
    listing = parse_listing(text)
    return Host(listing.gpus, listing.driver)


def candidate(claims, *, local=False, status=Status.PASSED):
    report = Report("id", (Check("import", status, ""),))
    return FoundImage(f"{'here' if local else 'there'}:{claims.id}", claims, local, report=report)


def best(text, *candidates, **options):
    return choose_image("torch", candidates, host(text), **options).image


def test_the_newest_that_runs_is_chosen_and_the_others_explained():
    choice = choose_image("torch", map(candidate, (NEW, OLD, MIDDLE)), host(H800))

    assert choice.image.claims == MIDDLE
    assert "8 x NVIDIA H800 (9.0) with driver 535.104.05" in choice.reason
    assert f"Not {NEW.id}: driver-too-old" in choice.reason
    assert OLD.id not in choice.reason


def test_code_for_the_card_beats_a_newer_release_with_only_ptx():
    only_ptx = torch_claims("2.10.0", "12.8", "9.12.0", "sm_90 compute_90", "525.60.13")

    assert best(RTX_5090, candidate(only_ptx), candidate(MIDDLE)).claims == MIDDLE


def test_among_equals_the_local_then_the_plain_one_wins():
    with_addon = replace(OLD, id=f"{OLD.id}-jupyter")

    assert best(V100, candidate(OLD), candidate(OLD, local=True)).is_local
    assert best(V100, candidate(with_addon), candidate(OLD)).claims == OLD


def test_every_card_of_a_mixed_host_counts():
    with pytest.raises(FailedError, match="can run on") as refusal:
        best(V100 + RTX_5090, candidate(OLD), candidate(MIDDLE))

    reasons = " ".join(finding.message for finding in refusal.value.findings)
    assert "no code for the Tesla V100" in reasons
    assert "no code for the NVIDIA GeForce RTX 5090" in reasons
    assert best(V100, candidate(NEW), force=True).claims == NEW


@pytest.mark.parametrize("status", [Status.FAILED, Status.SKIPPED])
def test_an_unverified_image_is_never_chosen(status):
    with pytest.raises(FailedError, match="has passed verification"):
        best("", candidate(NEW, status=status), force=True)


def test_another_platforms_image_is_not_offered():
    with pytest.raises(FailedError, match="There is no image of torch"):
        best("", replace(candidate(NEW), architecture="arm64"))


def test_an_images_name_says_nothing_of_its_platform():
    named = replace(candidate(replace(NEW, id=f"{NEW.id}-no-arm64")), architecture="amd64")
    assert best("", named) == named
