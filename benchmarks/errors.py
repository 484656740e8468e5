"""The errors that the command line prints as one line."""


class UsageError(Exception):
    """A fault in what the user asked for or supplied. The message gives cause and remedy."""


class Terminated(BaseException):
    """Training stopped at a checkpoint, because the process got SIGTERM."""
