"""The errors that reelvec raises on purpose. Each message is one line that a user can act on."""


class ReelvecError(Exception):
    """Base of all reelvec errors."""


class InputError(ReelvecError, ValueError):
    """An argument, a text or a label file that cannot be used."""


class ModelError(ReelvecError):
    """A model that cannot be found, loaded, exported or run."""


class StoreError(ReelvecError):
    """A store that is missing, busy, damaged, full, or was built with another model."""


class MediaError(ReelvecError):
    """A file that gives no frames.

    `lasting` is true when the cause lies in the file's content, so that another try is pointless.
    """

    def __init__(self, path: str, reason: str, lasting: bool = True) -> None:
        super().__init__(path, reason, lasting)
        self.path = path
        self.reason = reason
        self.lasting = lasting

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


def first_line(error: BaseException) -> str:
    """Shorten a library's error to what fits in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__
