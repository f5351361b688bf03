"""Keep a CSV cell from running as a formula, by the apostrophe that spreadsheets take for text."""

import re

_LIKE_A_FORMULA = re.compile(r"'*([\t\r]|\s*[=+\-@])")


def guard_formula(cell: str) -> str:
    """Add an apostrophe, also to a cell that only looks guarded, so that this can be undone."""
    return f"'{cell}" if _LIKE_A_FORMULA.match(cell) else cell


def unguard_formula(cell: str) -> str:
    """Undo `guard_formula`."""
    return cell.removeprefix("'") if _LIKE_A_FORMULA.match(cell) else cell
