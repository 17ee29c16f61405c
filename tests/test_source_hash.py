import ast
from pathlib import Path

import pytest

from stream import source_hash


@pytest.mark.parametrize(
    ("edited_file", "changes_hash"),
    [("kernel.py", True), ("tables/limits.py", True), ("units.py", True), ("other.py", False)],
)
def test_hash_covers_transitive_imports_only(tmp_path, monkeypatch, edited_file, changes_hash):
    package = tmp_path / "stream"
    (package / "tables").mkdir(parents=True)
    (package / "kernel.py").write_text("from stream.tables import (\n    limits,\n)\n")
    (package / "tables/limits.py").write_text("from stream.units import SECOND\n")
    (package / "units.py").write_text("SECOND = 1000\n")
    (package / "other.py").write_text("")
    monkeypatch.setattr(source_hash, "_ROOT", tmp_path)
    monkeypatch.setattr(source_hash, "_read_module", source_hash._read_module.__wrapped__)

    before = source_hash.hash_sources.__wrapped__("stream.kernel")
    with (package / edited_file).open("a") as file:
        file.write("EDITED = True\n")
    assert (source_hash.hash_sources.__wrapped__("stream.kernel") != before) == changes_hash


def test_package_uses_only_the_import_form_that_the_hash_follows():
    for path in Path(source_hash.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert all(alias.name.split(".")[0] != "stream" for alias in node.names), path
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, path
