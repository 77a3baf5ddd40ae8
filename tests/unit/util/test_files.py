import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagebuild.model.errors import InputError
from imagebuild.util.files import cache_folder, check_decoded, decode, read_text, user_folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_bom_decides_the_encoding(encoding):
    assert decode("\ufeffKöln\r\n训练 🚀\r".encode(encoding)) == "Köln\n训练 🚀\n"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_a_wide_encoding_that_no_bom_of_utf16_announces_is_refused(tmp_path, encoding):
    (tmp_path / "file").write_text("numpy\n", encoding=encoding)
    with pytest.raises(InputError, match="UTF-16 with no BOM") as refusal:
        read_text(tmp_path / "file")
    assert "iconv" in refusal.value.remedy


@pytest.mark.parametrize(("word", "encoding"), [("Köln", "cp1252"), ("训练", "gbk")])
@pytest.mark.parametrize("line", [None, 3])
def test_other_bytes_are_refused_in_a_value_alone(tmp_path, word, encoding, line):
    file = tmp_path / "file"
    file.write_text(f"# {word}\nplain\ncity={word}\n", encoding=encoding)
    _, plain, city = read_text(file).splitlines()

    check_decoded(plain, file)
    with pytest.raises(InputError, match="file:3: this line has bytes") as refusal:
        check_decoded(city, file, line)
    assert "iconv" in refusal.value.remedy


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_utf8_is_always_read_as_utf8(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize("data", [b"name: a\0b\n", b"framework: torch 2.8\n\0"])
def test_a_stray_zero_byte_does_not_make_utf16(data):
    with pytest.raises(ValueError, match="not a text file"):
        decode(data)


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
