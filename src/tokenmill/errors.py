"""The error and the warning that tokenmill addresses to its user."""


class TokenmillError(Exception):
    """A mistake that the user can mend. The message says what, where and what to do."""


class TokenmillWarning(UserWarning):
    """The run goes on, but its result may not be what the user expects."""
