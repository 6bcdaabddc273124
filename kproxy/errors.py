"""The error that users see."""


class KproxyError(Exception):
    """A problem that the user can fix. Its message says what failed and what to do."""
