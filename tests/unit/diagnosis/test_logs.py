import gzip
import io
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagebuild.diagnosis.reader import BLOCK_SIZE, explain_file, explain_stream, explain_text
from imagebuild.model.errors import InputError
from tests.support.cli import imagebuild

ERROR = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
LOG = f"开始训练\nstep 1\n[rank3]: 训练失败：{ERROR}，请检查\n"


def explain(data):
    return explain_stream(io.BufferedReader(io.BytesIO(data)))


@pytest.mark.parametrize(
    "data",
    [
        *(LOG.encode(name) for name in ("utf-8-sig", "utf-16")),
        f"\ufeff{LOG}".encode("utf-16-be"),
        LOG.replace("\n", "\r\n").encode(),
        LOG.replace("kernel", "\x1b[1;31mkernel\x1b[0m").encode(),
        LOG.replace("kernel", "\\u001b[31mkernel\\u001b[0m").encode(),
        "开始训练\n".encode("gbk") + LOG.partition("\n")[2].encode(),
        gzip.compress(LOG.encode()),
    ],
    ids=range(8),
)
def test_a_log_reads_the_same_however_it_was_saved(data):
    (finding,) = explain(data)
    assert finding.message.endswith(f"Line 3: [rank3]: 训练失败：{ERROR}，请检查")


def test_utf16_that_was_appended_to_a_plain_log_is_read():
    (finding,) = explain(b"step\n" * 2000 + ERROR.encode("utf-16"))
    assert finding.cause == "gpu-arch-unsupported"


@pytest.mark.parametrize(
    "junk", [b"\0", b"A=1\0B=2\0", b"\0" * 300, b"\0" * 5000, b"\x81\xff\x90 "], ids=range(5)
)
def test_stray_bytes_hide_no_message(junk):
    (finding,) = explain(junk + (LOG + "step 2\n" * 900).encode())
    assert finding.message.endswith(f"Line 3: [rank3]: 训练失败：{ERROR}，请检查")


@pytest.mark.parametrize("encoding", ["gbk", "utf-16-le", "utf-16-be", "utf-32"])
def test_another_encoding_hides_no_message(encoding):
    (finding,) = explain(LOG.encode(encoding))
    assert "Line 3: [rank3]: " in finding.message
    assert ERROR in finding.message


def test_a_wrapped_message_is_quoted_on_one_line():
    (finding,) = explain_text(ERROR.replace("image ", "image\n    "))
    assert finding.message.endswith(ERROR)


def test_a_progress_bar_is_not_quoted():
    (finding,) = explain_text("".join(f"{n}%|###\r" for n in range(100)) + ERROR)
    assert finding.message.endswith(f"Line 1: {ERROR}")


def test_the_quote_holds_no_password_and_no_terminal_code():
    (finding,) = explain_text(f"https://ci:hunter2@mirror.example.com \x07\x9b {ERROR}")
    assert "hunter2" not in finding.message
    assert finding.message.isprintable()


@pytest.mark.parametrize("filler", [b"step 1\n", b"x", b"x "])
def test_a_message_across_two_blocks_is_found(filler):
    before = (filler * BLOCK_SIZE)[: BLOCK_SIZE - 40]
    (finding,) = explain(before + ERROR.encode() + filler * 100)
    assert f"Line {before.count(10) + 1}:" in finding.message
    assert len(finding.message) < 400


class Endless(io.RawIOBase):
    """One line of many megabytes, made as it is read."""

    def __init__(self, blocks):
        self.pieces = iter([b"x" * 4096] * (blocks * BLOCK_SIZE // 4096) + [ERROR.encode()])

    def readable(self):
        return True

    def readinto(self, buffer):
        piece = next(self.pieces, b"")
        buffer[: len(piece)] = piece
        return len(piece)


def test_memory_does_not_grow_with_an_endless_line():
    explain_text(ERROR)
    tracemalloc.start()
    findings = explain_stream(io.BufferedReader(Endless(blocks=40)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [finding.cause for finding in findings] == ["gpu-arch-unsupported"]
    assert peak < 16 * BLOCK_SIZE


@given(st.binary().filter(lambda data: not data.startswith(b"\x1f\x8b")))
def test_any_bytes_are_a_log(data):
    assert explain(data) == ()


def test_a_missing_or_damaged_file_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        explain_file(tmp_path / "none.log")
    with pytest.raises(InputError, match="damaged"):
        explain(gzip.compress(LOG.encode())[:-12])


def test_the_command_reads_a_pipe_or_a_file(tmp_path):
    (finding,) = json.loads(imagebuild("explain", "--json", stdin=LOG).stdout)["findings"]
    assert finding["cause"] == "gpu-arch-unsupported"
    assert ERROR in finding["message"]
    assert "imagebuild check" in finding["remedy"]
    (tmp_path / "fine.log").write_text("step 1\n")
    assert "No known cause" in imagebuild("explain", tmp_path / "fine.log").stdout
