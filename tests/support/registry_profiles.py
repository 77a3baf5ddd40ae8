"""Stand-ins for hosted registries: settings of the gateway, with the source of each rule."""

from tests.support.gateway import refusal

_IMAGE_TYPES = ("application/vnd.oci.image.", "application/vnd.docker.")


def only_listed_types(request):
    """GitLab refuses an artifactType that is not on its list: ocx-sh/ocx#480."""
    if manifest := request.manifest:
        kinds = [
            manifest.get("artifactType"),
            *(e["mediaType"] for e in manifest.get("layers", ())),
        ]
        for kind in (each for each in kinds if each and not each.startswith(_IMAGE_TYPES)):
            detail = f"unknown media type: {kind}"
            return refusal(400, "MANIFEST_INVALID", "manifest invalid", detail=detail)
    return None


def no_empty_config(request):
    """Alibaba's registry refuses OCI's empty config: koordinator-sh/koordinator#3194."""
    kind = (request.manifest or {}).get("config", {}).get("mediaType", "")
    return "empty" in kind and refusal(403, "DENIED", f"unknown manifest class for {kind}")


def referrers_lead_away(request):
    """GHCR answers with a 303 to a page whose rate is limited: artifacthub/hub#4785."""
    if request.path == "/web-page":
        return 429, {}, b"<html>Too many requests</html>"
    return "/referrers/" in request.path and (303, {"Location": "/web-page"}, b"")


def denies_what_is_not_there(request):
    """Several registries answer 403, not 404, until the first push has made the repository."""
    is_read = request.method in ("GET", "HEAD") and request.path != "/v2/"
    denial = refusal(403, "DENIED", "requested access to the resource is denied")
    return is_read and not request.gateway.has_blobs and denial


def few_pulls(request):
    """Docker Hub counts each GET of a manifest as a pull, and no HEAD: its usage limits."""
    is_pull = request.method == "GET" and "/manifests/" in request.path
    is_over = request.gateway.count("GET", "/manifests/") > 200
    return is_pull and is_over and refusal(429, "TOOMANYREQUESTS", "pull rate limit reached")


def whole_uploads_only(request):
    """Artifact Registry takes no chunked upload: its page on the Docker Registry API."""
    return request.method == "PATCH" and refusal(405, "UNSUPPORTED", "chunks are not supported")


def immutable_in_ecr(request):
    """ImageTagAlreadyExistsException in ECR's API reference. The words: moby/buildkit#3776."""
    words = "The image tag already exists and cannot be overwritten: the repository is immutable."
    return request.overwrites_a_tag and refusal(400, "TAG_INVALID", words)


def immutable_in_harbor(request):
    """Harbor's page "Tag Immutability Rules"."""
    words = "Failed to process request due to the tag being configured as immutable."
    return request.overwrites_a_tag and refusal(412, "PRECONDITION", words)


def over_quota(request):
    """Harbor answers 403 when a project's quota is spent: goharbor/harbor-cli#96."""
    words = "adding 1 GiB of storage resource will exceed the configured upper limit"
    return request.method == "PUT" and refusal(403, "DENIED", words, detail={"project": "acme"})


PROFILES = {
    "ghcr": {"tokens": True, "rules": [referrers_lead_away, denies_what_is_not_there]},
    "docker-hub": {"tokens": True, "referrers": True, "page_size": 3, "rules": [few_pulls]},
    "gitlab": {"tokens": True, "rules": [only_listed_types]},
    "ecr": {"tokens": "basic", "referrers": True, "rules": [immutable_in_ecr]},
    "google": {"tokens": True, "referrers": True, "rules": [whole_uploads_only]},
    # Before 2.8, it had no referrers API.
    "harbor": {"tokens": True, "rules": [immutable_in_harbor]},
    "alibaba": {"tokens": True, "rules": [no_empty_config, denies_what_is_not_there]},
}
