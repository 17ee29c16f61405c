"""The interface of a file format."""

from collections.abc import Callable
from dataclasses import dataclass

from stream.config.file import FileConfig
from stream.sources.files.raw_table import RawTable


@dataclass(frozen=True)
class FileFormat:
    """Recognizes and reads the decompressed content of a file."""

    #: For error messages.
    name: str
    #: The content is converted to UTF-8 with LF line endings before either function receives it.
    is_text: bool
    matches_content: Callable[[bytes], bool]
    #: Sets `format_details["format"]`, calls `check_table_shape` before it allocates cells, and
    #: raises `UserError` for invalid content.
    read_table: Callable[[bytes, FileConfig], RawTable]
