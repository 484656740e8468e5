"""The error that the command line prints as one line."""


class UsageError(Exception):
    """A fault in what the user asked for or supplied. The message gives cause and remedy."""
