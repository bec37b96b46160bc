import pytest

from embpack import texts

CLEAN = "Grüße, 世界\n  indented\nlast line\n"


def saved(tmp_path, data):
    path = tmp_path / "text.txt"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n \t\n\n"),
        CLEAN.rstrip("\n"),
    ],
)
def test_files_as_people_save_them_read_alike(tmp_path, variant):
    path = saved(tmp_path, variant)
    assert "".join(texts.read_chunks(path)) == CLEAN
    assert list(texts.read_lines(path)) == ["Grüße, 世界", "indented", "last line"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        ("\ufeff \r\n\r\n", "is empty"),
        (b"fine\nfine\ncaf\xe9\n", "line 3: not UTF-8"),
        (b"PK\x03\x04\x00\x00", "line 1: not UTF-8 text. The file is binary"),
        (CLEAN.encode("utf-16"), "line 1: .*UTF-16"),
    ],
)
def test_what_is_not_text_is_refused_with_its_line(tmp_path, data, message):
    with pytest.raises(ValueError, match=f"text.txt.*{message}"):
        texts.check_text(saved(tmp_path, data))


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        texts.check_text(tmp_path / "nothing")
    with pytest.raises(ValueError, match="is a folder"):
        texts.check_text(tmp_path)


def test_one_endless_line_comes_in_bounded_chunks(tmp_path):
    text = "word " * texts.PIECE + "end\n"
    chunks = list(texts.read_chunks(saved(tmp_path, text)))
    assert "".join(chunks) == text
    assert max(map(len, chunks)) <= 2 * texts.PIECE
