import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagebuild.site.files import cache_folder, decode, user_folder

FILES = (
    "env: {AUTHOR: %s}\n",
    "# %s\nframework: torch 2.8\ncuda: [12.6, 12.8]\npython: 3.12\n",
    "numpy==2.1  # %s\nscipy\n",
    "# A long comment about this matrix and its packages.\n" * 200 + "env:\n  AUTHOR: %s\n",
)
WESTERN = (
    *("Müller", "Jürgen Groß", "Schäfer", "Größe", "Straße", "René", "François", "Benoît"),
    *("Société Générale", "déjà vu", "José", "Muñoz", "García", "Ibáñez", "¿Qué?", "Gonçalves"),
    *("Conceição", "configuração", "Søren", "Håkon", "café, 5 €", "© 2025 Acme", "Acme™"),
)
# Each is also clean GB18030.
AMBIGUOUS = ("Köln", "Hélène", "Peña", "João", "Åsa", "Hämäläinen", "25°C")
CHINESE = (
    *(
        "训练",
        "张三",
        "李",
        "王玥",
        "朱镕基",
        "訓練",
        "你好",
        "北京",
        "清华源",
        "（可选）",
        "第3步",
    ),
    *("使用GPU训练", "作者：赵磊", "训练用的镜像，请勿修改", "为了加快速度，这里使用国内镜像源。"),
)
SYMBOLS = ("🚀", "✅ done", "┌──┬──┐", "\x1b[31m███▌\x1b[0m 50%", "\x07\x08\x08 é", "°±", "ÄÖÜ")
SAMPLES = {
    "cp1252": (*WESTERN, *AMBIGUOUS),
    "gbk": CHINESE,
    "utf-8": (*WESTERN, *AMBIGUOUS, *CHINESE, *SYMBOLS),
    **dict.fromkeys(
        ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
        ("plain", "Müller", "Köln", "训练", "上海", "🚀"),
    ),
}


@pytest.mark.parametrize("encoding", SAMPLES)
def test_one_word_is_enough_to_tell_the_encoding(encoding):
    texts = [file % word for word in SAMPLES[encoding] for file in FILES]
    assert [text[-60:] for text in texts if decode(text.encode(encoding)) != text] == []


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_utf8_is_always_read_as_utf8(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize("data", [b"name: a\0b\n", b"framework: torch 2.8\n\0"])
def test_a_stray_zero_byte_does_not_make_utf16(data):
    with pytest.raises(ValueError, match="not a text file"):
        decode(data)


def test_utf8_is_read_without_the_slow_import():
    code = "import sys, imagebuild.site.files as f; f.decode('é'.encode()); print(*sys.modules)"
    assert "charset_normalizer" not in subprocess.check_output(
        [sys.executable, "-c", code], text=True
    )


@pytest.mark.parametrize(
    ("value", "cache", "config"),
    [("", "home/.cache", "home/.config"), ("here", "here", "here"), ("{}/a", "a", "a")],
)
def test_the_user_folders(tmp_path, monkeypatch, value, cache, config):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", value.format(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", value.format(tmp_path))

    assert cache_folder("ids") == tmp_path / cache / "imagebuild/ids"
    assert user_folder("config") == tmp_path / config
