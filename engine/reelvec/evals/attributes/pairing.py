"""The first step of both one-to-one scores."""


def without_identical(pieces: list[str], values: list[str]) -> tuple[list[str], list[str]]:
    """Pair off equal texts, and return the pieces and the gold values that are left."""
    rest, left = [], list(values)
    for piece in pieces:
        if piece in left:
            left.remove(piece)
        else:
            rest.append(piece)
    return rest, left
