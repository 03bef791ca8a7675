"""The errors that circuits raises on purpose. The command line prints them as one message."""


class CircuitsError(ValueError):
    """The input cannot give a right answer. The message names the cause and the fix."""


class NotEnoughData(CircuitsError):
    """The input is well formed, but any result from it would be noise."""
