"""The space after a CSV file's separator. People type it for looks, and it also begins most tokens, as in " Mary"."""

import io
import re
from collections.abc import Callable, Mapping, Sequence

from .labels import from_cells
from .names import in_role, is_answer

QUOTE_MARK = "\ud801"  # no prompt can hold it
_QUOTED = re.compile(r'"[^"]*(?:"|$)')


def is_spaced(header: str, first_row: str, separator: str, columns: int, quotes: bool) -> bool:
    """Whether the file was typed as "a, b" throughout. Otherwise a space after the separator belongs to the cell."""
    if quotes:
        first_row = "".join(spaced_before_quotes([first_row], separator))
        header, first_row = _QUOTED.sub("", header), _QUOTED.sub("", first_row)
    return 0 < columns - 1 <= min(line.count(f"{separator} ") for line in (header, first_row))


def spaced_before_quotes(lines: list[str], separator: str) -> list[str]:
    """With a space before each quoted cell too, where people leave it out because other programs would not take it."""
    return _with_quoted_cells(lines, separator, lambda before, cell: (before and f"{separator} ") + cell)


def marked_quotes(lines: list[str], separator: str) -> list[str]:
    """With `QUOTE_MARK` at the start of each quoted cell. A CSV reader does not tell which those were."""
    return _with_quoted_cells(lines, separator, lambda before, cell: f'{before}"{QUOTE_MARK}{cell[1:]}')


def _with_quoted_cells(lines: list[str], separator: str, change: Callable[[str, str], str]) -> list[str]:
    quoted_cell = re.compile(rf'(^|{re.escape(separator)} ?)("(?:[^"]++|"")*+(?:"|\Z))', re.MULTILINE)
    text = quoted_cell.sub(lambda found: change(found[1], found[2]), "".join(lines))
    return io.StringIO(text, newline="").readlines()


def require_clear_spaces(
    columns: Mapping[str, Sequence[str]],
    prompts: str,
    separator: str,
    were_dropped: bool,
    unquoted: Callable[[str], list[tuple[int, str]]],
) -> None:
    """Refuse a file in which those spaces may or may not be part of the answers, or of the corrupt prompts.

    `unquoted` gives the line and the text of each cell of a column that is filled and stands in no quotation marks.
    """
    others = [name for name in list(columns)[1:] if name != prompts]
    if were_dropped:
        for name in (name for name in others if is_answer(name) and _are_words(columns[name], separator)):
            for line, cell in unquoted(name):
                if not cell.startswith(" "):
                    raise ValueError(
                        f"A space follows each {separator!r}, so the answer in the column {name!r} could be "
                        f"{' ' + cell!r} or {cell!r}, which are different tokens. From line {line} on, put each answer "
                        f'in quotes, as in " {cell}". If the answers have no leading space, pass '
                        f"separator={separator + ' '!r}."
                    )
        return
    for name in in_role([name for name in columns if name != prompts], "corrupt"):
        first, second = (side for side in columns if side in (prompts, name))
        pairs = zip(columns[first], columns[second], strict=True)
        differ = all(b.startswith(" ") and not a.startswith(" ") for a, b in pairs)
        if differ and _are_words(columns[name], separator) and (cells := unquoted(second)):
            line, cell = cells[0]
            raise ValueError(
                f"From line {line} on, one prompt of each pair starts with a space, as {cell[:30]!r} does, "
                f"and the other does not. Delete the space after that {separator!r}, or put the prompt in quotes "
                "if the space is meant."
            )


def _are_words(cells: Sequence[str], separator: str) -> bool:
    return isinstance(from_cells(cells, separator)[0], str)
