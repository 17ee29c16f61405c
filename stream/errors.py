"""The one error that users are meant to read."""


class UserError(Exception):
    """A mistake in the input or the config. The message names the cause and the cure."""
