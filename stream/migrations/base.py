"""The mechanism that all stored formats share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from stream.errors import UserError


class UnsupportedFormatError(UserError):
    """Stored data has a format version that this release cannot read."""


@dataclass(frozen=True)
class StoredFormat[Document]:
    """A versioned format. To change it, append a migration: that increments `version`."""

    name: str
    #: `migrations[n]` converts a decoded document from version `n + 1` to version `n + 2`.
    migrations: Sequence[Callable[[Document], Document]] = ()

    @property
    def version(self) -> int:
        """The version that this release writes."""
        return len(self.migrations) + 1

    def check_version(self, version: int, source: str) -> None:
        """Raise `UnsupportedFormatError`, naming `source`, unless `version` can be read."""
        if not 1 <= version <= self.version:
            remedy = " Upgrade sensorcast." if version > self.version else ""
            raise UnsupportedFormatError(
                f"Unsupported {self.name} format version {version} in {source}: "
                f"expected 1 to {self.version}.{remedy}"
            )

    def migrate_document(self, document: Document, version: int, source: str) -> Document:
        """Return `document`, which was read from `source` at `version`, in the current version."""
        self.check_version(version, source)
        for migration in self.migrations[version - 1 :]:
            document = migration(document)
        return document


def rename_keys[Value](mapping: Mapping[str, Value], names: Mapping[str, str]) -> dict[str, Value]:
    """Return a copy of `mapping` with each key in `names` replaced by its new name."""
    return {names.get(key, key): value for key, value in mapping.items()}
