"""A cell that cannot be interpreted."""


class CellError(Exception):
    """`cause` completes a sentence that starts with `cell`. The reader adds the file, line and column."""

    def __init__(self, cell: str, cause: str, *, may_be_missing: bool = False) -> None:
        super().__init__(f"{cell[:60]!r} {cause}")
        self.cell = cell
        self.may_be_missing = may_be_missing  # whether the error should suggest --na-values


class AmbiguousCellError(CellError):
    """The cells so far have two valid interpretations as `kind`. A later cell may rule one out."""

    def __init__(self, cell: str, cause: str, kind: str) -> None:
        super().__init__(cell, cause)
        self.kind = kind
