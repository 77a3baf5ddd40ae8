import zstandard

from imagebuild.model.sizes import MIB
from imagebuild.oci.streams import zstd_compressed, zstd_inflated


def test_no_frame_is_longer_than_its_window_however_the_input_was_cut():
    content = bytes(range(256)) * (65 * MIB // 256)
    frames = list(zstd_compressed([content[:1000], content[1000:]]))
    headers = map(zstandard.get_frame_parameters, frames)
    assert [(each.content_size, each.window_size) for each in headers] == [
        (64 * MIB,) * 2,
        (MIB,) * 2,
    ]
    assert frames == list(zstd_compressed([content]))
    assert b"".join(zstd_inflated(frames)) == content
