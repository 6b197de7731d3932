"""The errors that tosa_ref raises."""


class TosaError(Exception):
    """A file, graph or input is invalid, or running it has no defined result."""


class UnpredictableError(TosaError):
    """The specification leaves the result undefined, as for overflow or a stray index."""
