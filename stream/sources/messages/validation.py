"""Limits on the contents of a message, and the error for an invalid one."""

#: Maximum characters in a device id, a measurement name, a channel name or a field path.
MAX_NAME_LENGTH = 256
#: Maximum levels of objects within the object that holds the channels.
MAX_NESTING_DEPTH = 16
#: Replaces the document of a message whose rejection has already been recorded.
REJECTED_DOCUMENT = object()


class InvalidMessageError(Exception):
    """A message, or a part of one, is invalid. `reason` and `detail` go into its dead letter."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.detail = reason, detail
