"""What gets installed: the wheel's files and its dependencies."""

import ast
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.conftest import ROOT

#: Never imported by us: kafka-python's checksums and codecs, and the zones of `zoneinfo`.
INDIRECT_DEPENDENCIES = {"crc32c", "lz4", "python-snappy", "zstandard", "tzdata"}
#: protoc, which runs as a subprocess, and the well-known types that a Protobuf schema may import.
INDIRECT_DEPENDENCIES |= {"grpcio-tools", "googleapis-common-protos"}
#: Each release of the second pins the first.
PINNED_BY = {"pydantic-core": "pydantic", "llvmlite": "numba"}


def find_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("files"):
            # importlib.resources.files: a package whose data is read.
            yield from (name.value for name in node.args[:1] if isinstance(name, ast.Constant))


def test_wheel_contains_exactly_the_package_files(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "stream").rglob("*") if "__pycache__" not in path.parts)
    assert packed == {path.relative_to(ROOT).as_posix() for path in files if path.is_file()}
    assert {"stream/outputs/schemas/scores.json", "stream/web/assets/page.html"} <= packed


def test_declared_dependencies_match_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {canonicalize_name(Requirement(line).name) for line in project["dependencies"]}
    modules = {
        module.partition(".")[0]
        for path in (ROOT / "stream").rglob("*.py")
        for module in find_imported_modules(path)
    } - {"stream", *sys.stdlib_module_names}
    # `google` is a namespace package with several providers.
    providers = packages_distributions() | {"google": ["protobuf"]}
    used = {canonicalize_name(providers.get(module, [module])[0]) for module in modules}
    assert declared == {PINNED_BY.get(name, name) for name in used} | INDIRECT_DEPENDENCIES
