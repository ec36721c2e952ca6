"""A user's mistakes, which a command reports in one line and without a traceback."""


class UserError(Exception):
    """Bad input: exit 1. The message names the cause and, where there is one, the cure."""


class UsageError(Exception):
    """Arguments that do not go together: the usage line, and exit 2."""
