"""The errors that reelvec raises on purpose. Each message is one line that a user can act on."""

_MAX_QUOTED_CHARACTERS = 400


class ReelvecError(Exception):
    """The base class of every error that reelvec raises on purpose."""


class InputError(ReelvecError, ValueError):
    """An argument, a text, or a file such as a label list or a table cannot be used."""


class UnknownItem(InputError):
    """A store has no item with an id."""


class ModelError(ReelvecError):
    """A model cannot be found, loaded, exported or run."""


class StoreError(ReelvecError):
    """A store is missing, busy, damaged or full, or was built with another model."""


class MediaError(ReelvecError):
    """A video or an image gives no frames.

    Attributes:
        path: The file's path or URL.
        reason: What is wrong with the file, in one line.
        lasting: Whether the cause lies in the file's content, so that another try is pointless.
    """

    def __init__(self, path: str, reason: str, lasting: bool = True) -> None:
        super().__init__(path, reason, lasting)  # all three, so that it can be pickled
        self.path = path
        self.reason = reason
        self.lasting = lasting

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


def first_line(error: BaseException) -> str:
    """Return the start of a library's error message, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:_MAX_QUOTED_CHARACTERS]
