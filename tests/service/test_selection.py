"""The file that holds a bulk action to what a person looked at."""

import pytest

from onceward.core.errors import ConfigError
from onceward.operations.files import selection
from onceward.operations.files.reader import UnusableFile

A, B = "a" * 64, "0" * 63 + "b"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "parked.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return selection.read(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        f'"effect_id","identity","version"\r\n"{A}","{{""id"":""1""}}","4"\r\n"{B}","","12"\r\n',
        f"\ufeffsep=;\r\nVersion;Effect ID;;\r\n;;;\r\n4;{A};;\r\n\r\n12;{B};seen, twice\r\n",
        f"effect_id\tnote\tversion\n{A}\t\xe9\t4\n{B}\t\t12\n{A}\t\t4".encode("cp1252"),
        f"effect_id\tversion\r\n{A}\t4\r\n{B}\t12\r\n".encode("utf-16"),
        f"\ufeffeffect_id,version\n{A},4\n{B},12".encode("utf-16-be"),
        pytest.param(f'events;effect_id;version\n"{"x," * 500_000}";{A};4\n;{B};12', id="huge"),
        f'{{"effect_id": "{A}", "version": 4}}\n\n{{"version": 12, "effect_id": "{B}"}}\n',
    ],
)
def test_saved_forms_name_the_same_versions(read, content):
    assert read(content) == {A: 4, B: 12}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{A},4", "no header names the columns effect_id and version"),
        (f"effect_id\n{A}", "line 1: the header must name"),
        (f"effect_id,version,version\n{A},4,5", "once each"),
        (f"effect_id,version\n{A[:12]},4\n{B}", "(?s)line 2: .* whole effect_id.*line 3: ''"),
        (f"effect_id,version\n{A},4\n{A},5", "line 3: an earlier line has another version"),
        (f'{{"effect_id": "{A}", "version": true}}', "line 1: 'True' is not a version"),
        (f'{{"effect_id": "{A}", "version": 4}}\n[', "line 2: .*is not JSON"),
        (b"effect_id\x00,version", 'save it as "CSV UTF-8"$'),
    ],
)
def test_a_refusal_names_the_cause(read, content, cause):
    with pytest.raises(UnusableFile, match=cause):
        read(content)


def test_saving_never_replaces_a_file(tmp_path):
    (path := tmp_path / "checked.csv").write_text("edited")
    with pytest.raises(ConfigError, match="exists already"):
        selection.save(path, [])
    assert path.read_text() == "edited"
