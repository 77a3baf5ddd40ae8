"""An image's uploads must not outlast a fault or the process. No request is sent."""

import subprocess
import sys
import threading
from itertools import repeat

import pytest

from imagebuild.model.errors import NetworkError
from imagebuild.oci.manifests import Blob, OciImage
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry, _BlobStream
from imagebuild.site.settings import Site

LEAVE_IN_MID_UPLOAD = """
import threading
from imagebuild.oci.manifests import Blob, OciImage
from imagebuild.oci.registry import Registry
from imagebuild.oci.reference import Reference
from imagebuild.site.settings import Site

begun = threading.Event()

def upload(blob):
    if blob.digest == "endless":
        begun.set()
        threading.Event().wait()
    return 0

registry = Registry(Reference("localhost", "ml"), Site())
registry.upload = upload
image = OciImage(b"{}", (Blob("endless", 1, lambda: iter(())),))
threading.Thread(target=registry.upload_image, args=[image], daemon=True).start()
begun.wait()
"""


def test_the_process_can_end_while_another_thread_uploads():
    """As after Ctrl-C in `build --push --jobs 2`."""
    subprocess.run([sys.executable, "-c", LEAVE_IN_MID_UPLOAD], check=True, timeout=120)


def test_a_small_layer_that_fails_stops_a_large_one(monkeypatch):
    begun, stopped = threading.Event(), threading.Event()

    def upload(blob):
        if blob.digest == "small":
            begun.wait()
            raise NetworkError("refused")
        if blob.digest == "large":
            begun.set()
            try:
                for _ in _BlobStream(blob):
                    pass
            finally:
                stopped.set()
        return 0

    registry = Registry(Reference("localhost", "ml"), Site())
    monkeypatch.setattr(registry, "upload", upload)
    layers = (Blob("large", 2, lambda: repeat(b"x")), Blob("small", 1, lambda: iter(())))
    with pytest.raises(NetworkError, match="refused"):
        registry.upload_image(OciImage(b"{}", layers))
    assert stopped.wait(60)
