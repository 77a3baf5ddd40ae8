"""The product's backends, on an engine that a test has started or on none."""

from contextlib import contextmanager
from unittest.mock import patch

from imagebuild.backends import Backends
from imagebuild.build.bases import BOOTSTRAP_REPOSITORY, BaseFinder
from imagebuild.build.kept import KeptResults
from imagebuild.model.defaults import DEFAULT_BASE
from imagebuild.model.stack import Platform
from imagebuild.site.settings import load_site
from imagebuild.verification.demands import Demands
from imagebuild.verification.verifier import Verifier


@contextmanager
def backends_on(engine, site=None):
    """With no engine, their default is the store and bubblewrap."""
    with Backends(None if engine else "none", site or load_site(), print) as backends:
        with patch("imagebuild.backends.connect_engine", return_value=engine):
            backends.default()
        yield backends


def verify_image(engine, reference, **wishes):
    with backends_on(engine) as backends:
        backend = backends.default()
        image = backend.images.find(reference)
        return Verifier(backend, load_site(), print).verify(image, Demands(None, **wishes))


def obtain_base(backends, name=DEFAULT_BASE, site=None):
    finder = BaseFinder(name, Platform.AMD64, backends, site or load_site(), print)
    return finder.obtain(KeptResults(backends.store, print))


def base_in(engine, site=None):
    """Put the default base in an engine, and return its name there."""
    with backends_on(engine, site) as backends:
        base = obtain_base(backends, site=site)
        if base.origin == "bootstrapped":
            return f"{BOOTSTRAP_REPOSITORY}:debian-bookworm"
        backends.default().images.write(base.image, [DEFAULT_BASE])
        return DEFAULT_BASE
