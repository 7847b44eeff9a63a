"""The errors that a user is expected to meet and can do something about."""


class AuPairError(Exception):
    """Base of this package's errors. The message names the cause and the remedy."""


class DataError(AuPairError, ValueError):
    """An example, an input or a file cannot be used as it is."""


class SetupError(AuPairError, ValueError):
    """The program, model, domain, machine or a setting cannot be used as it is. Trying again will not help."""


class OutageError(AuPairError):
    """An answer could not be judged for a reason that may pass, such as a lost connection. It is never a score."""


OUTAGES = (OutageError, ConnectionError, TimeoutError)
"""What a domain raises when it is worth asking again."""


class CapTooLowError(SetupError):
    """A cap was reached before there was anything to return."""


class StorageError(AuPairError, ValueError):
    """A journal or a saved portfolio cannot be read, written or used here. Nothing in it has been changed."""
