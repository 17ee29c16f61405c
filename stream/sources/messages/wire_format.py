"""Confluent's wire format: a version byte and a schema id precede the payload."""

#: By version byte: a four-byte id, or a 16-byte GUID.
_PREFIX_LENGTHS = {b"\0": 5, b"\1": 17}


def get_schema_prefix(message: bytes) -> bytes:
    """Return the version byte and the schema id of `message`, or b"" if it has none."""
    length = _PREFIX_LENGTHS.get(message[:1], 0)
    return message[:length] if len(message) >= length else b""


def remove_json_prefix(message: bytes) -> bytes:
    """Return `message` without its schema prefix if JSON follows, which needs no schema."""
    payload = message[len(get_schema_prefix(message)) :]
    return payload if payload.startswith((b"{", b"[", b'"')) else message
