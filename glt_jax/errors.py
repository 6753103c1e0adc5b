"""The error that users can act on."""


class InputError(ValueError):
    """An invalid file or setting. The message names the cause and the remedy."""
