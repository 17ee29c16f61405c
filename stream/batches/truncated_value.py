"""The placeholder for a message value that is too large to hold in memory."""


class TruncatedValue(bytes):
    """The first bytes of a value. `len` gives the full size, so that size limits reject it."""

    size: int
    #: The hexadecimal digest of the full value.
    sha256: str

    def __len__(self) -> int:
        return self.size
