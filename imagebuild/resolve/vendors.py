"""Names the way round a vendor's index that does not answer."""

from imagebuild.compat.builds import releases
from imagebuild.compat.judge import Judgement
from imagebuild.fetch.names import index_url
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.errors import ImagebuildError, NetworkError
from imagebuild.model.origins import PYPI
from imagebuild.site.addresses import host_of
from imagebuild.site.settings import Site


def with_way_round(error: ImagebuildError, judgement: Judgement, site: Site) -> ImagebuildError:
    """Return a cell's error. If its vendor's index failed, the remedy says what PyPI has."""
    build = judgement.build
    if not isinstance(error, NetworkError) or build is None or build.source == PYPI:
        return error
    if host_of(index_url(build.source, site)) not in error.message:
        return error
    release = f"{FRAMEWORKS[build.framework].title} {build.version}"
    remedy = (
        f"Only the index {build.source} has {release} for CUDA {build.cuda}. Check the network, or"
        f" name a mirror as `mirrors.vendors.{build.source}` in the site settings."
    )
    for other in releases(build.framework).get(build.version, ()):
        if other.source == PYPI and other.platform == build.platform:
            remedy += (
                f" PyPI has this release for CUDA {other.cuda}: to take that, write"
                f" `cuda: {other.cuda}` in the matrix. The project's files can stay."
            )
            break
    return NetworkError(error.message, remedy)
