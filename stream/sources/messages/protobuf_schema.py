"""Builds the descriptor of a Protobuf schema from the registry, with those that it imports."""

import re
import subprocess
import sys
import tempfile
from base64 import b64decode
from functools import lru_cache
from importlib import import_module
from pathlib import Path

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from stream.sources.messages.schema_registry import RegisteredSchema, UnusableSchemaError

_ROOT_FILE_NAME = "sensorcast-root.proto"
_COMPILER_TIMEOUT_SECONDS = 60
_IMPORT = re.compile(r"""//.*|/\*(?s:.*?)(?:\*/|\Z)|\bimport\s+(?:public|weak)?\s*["']([^"'\n]+)""")
_GOOGLE_FILE_NAME = re.compile(r"google/(?:protobuf|type)/\w+\.proto")
#: Like Google's files, Confluent's are imported without a reference in the registry.
_CONFLUENT_SOURCES = {
    "confluent/type/decimal.proto": """
        syntax = "proto3";
        package confluent.type;
        message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }
    """,
    "confluent/meta.proto": """
        syntax = "proto3";
        package confluent;
        import "google/protobuf/descriptor.proto";
        message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }
    """,
}


def build_file_descriptor(
    schema: RegisteredSchema, references: list[RegisteredSchema]
) -> FileDescriptor:
    """Return the descriptor of `schema` in a pool of its own, or raise `UnusableSchemaError`."""
    sources = _CONFLUENT_SOURCES | {entry.reference_name: entry.schema for entry in references}
    sources[_ROOT_FILE_NAME] = schema.schema
    files, pool, visited = FileDescriptorSet(), DescriptorPool(), set[str]()

    def add_file(name: str) -> None:
        if name in visited:
            return
        visited.add(name)
        file = _load_google_file(name) if name not in sources else _decode_file(sources[name])
        for dependency in file.dependency if file else filter(None, _IMPORT.findall(sources[name])):
            add_file(dependency)
        file = file or FileDescriptorProto.FromString(
            _compile_source(sources[name], files.SerializeToString())
        )
        file.name = name
        files.file.append(file)
        try:
            pool.Add(file)
        except TypeError as error:
            raise UnusableSchemaError(f"it is invalid Protobuf: {error}") from None

    add_file(_ROOT_FILE_NAME)
    return pool.FindFileByName(_ROOT_FILE_NAME)


def _load_google_file(name: str) -> FileDescriptorProto:
    try:
        if _GOOGLE_FILE_NAME.fullmatch(name):
            module = import_module(name.removesuffix(".proto").replace("/", ".") + "_pb2")
            return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    except ModuleNotFoundError:
        pass
    raise UnusableSchemaError(f"it imports {name!r} without a reference")


def _decode_file(source: str) -> FileDescriptorProto | None:
    """Return the descriptor if `source` is a serialized one in base64, and None if it is text."""
    try:
        return FileDescriptorProto.FromString(b64decode(source, validate=True))
    except ValueError, DecodeError:
        return None


@lru_cache(64)
def _compile_source(source: str, imported_files: bytes) -> bytes:
    """Return the serialized descriptor of `.proto` text, given those of its imports."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, _ROOT_FILE_NAME).write_text(source, "utf-8")
        Path(directory, "imports").write_bytes(imported_files)
        # protoc reports errors on the process's stderr, so it runs in a process of its own.
        result = subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--descriptor_set_in=imports",
             "--descriptor_set_out=output", _ROOT_FILE_NAME],
            cwd=directory, capture_output=True, timeout=_COMPILER_TIMEOUT_SECONDS,
        )  # fmt: skip
        errors = result.stderr.decode(errors="replace").strip()
        if result.returncode and _ROOT_FILE_NAME in errors:
            raise UnusableSchemaError(f"it is invalid Protobuf: {errors}")
        result.check_returncode()
        compiled = FileDescriptorSet.FromString(Path(directory, "output").read_bytes())
    return compiled.file[0].SerializeToString()
