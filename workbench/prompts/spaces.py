"""The space after a CSV file's separator. People type it for looks, and it also begins most tokens, as in " Mary"."""

import io
import re
from collections.abc import Mapping, Sequence

from .labels import from_cells
from .names import in_role, is_answer

_QUOTED = re.compile(r'"[^"]*(?:"|$)')


def is_spaced(header: str, first_row: str, separator: str, columns: int, quotes: bool) -> bool:
    """Whether the file was typed as "a, b" throughout. Otherwise a space after the separator belongs to the cell."""
    if quotes:
        first_row = "".join(spaced_before_quotes([first_row], separator))
        header, first_row = _QUOTED.sub("", header), _QUOTED.sub("", first_row)
    return 0 < columns - 1 <= min(line.count(f"{separator} ") for line in (header, first_row))


def spaced_before_quotes(lines: list[str], separator: str) -> list[str]:
    """With a space before each quoted cell too, where people leave it out because other programs would not take it."""
    quoted_cell = re.compile(rf'(^|{re.escape(separator)} ?)("(?:[^"]++|"")*+(?:"|\Z))', re.MULTILINE)
    text = quoted_cell.sub(lambda found: (found[1] and f"{separator} ") + found[2], "".join(lines))
    return io.StringIO(text, newline="").readlines()


def require_clear_spaces(
    columns: Mapping[str, Sequence[str]],
    prompts: str,
    line: int,
    separator: str,
    were_dropped: bool,
    lines: Sequence[str],
) -> None:
    """Refuse a file in which those spaces may or may not be part of the answers, or of the corrupt prompts.

    `line` is the number of the first row among the file's `lines`.
    """
    others = [name for name in list(columns)[1:] if name != prompts]
    if were_dropped:
        answers = [name for name in others if is_answer(name) and _are_words(columns[name], separator)]
        cells = [cell for name in answers for cell in columns[name] if cell]
        if cells and not any(cell.startswith(" ") for cell in cells) and not _is_quoted(cells[0], lines):
            raise ValueError(
                f"A space follows each {separator!r}, so the answer in the column {answers[0]!r} could be "
                f"{' ' + cells[0]!r} or {cells[0]!r}, which are different tokens. From line {line} on, put each answer "
                f'in quotes, as in " {cells[0]}". If the answers have no leading space, pass '
                f"separator={separator + ' '!r}."
            )
    elif in_role([prompts], "clean"):
        for name in in_role(list(columns), "corrupt"):
            first, second = (columns[side] for side in columns if side in (prompts, name))
            differ = all(b.startswith(" ") and not a.startswith(" ") for a, b in zip(first, second, strict=True))
            if differ and not _is_quoted(second[0], lines):
                raise ValueError(
                    f"From line {line} on, one prompt of each pair starts with a space, as {second[0][:30]!r} does, "
                    f"and the other does not. Delete the space after that {separator!r}, or put the prompt in quotes "
                    "if the space is meant."
                )


def _is_quoted(cell: str, lines: Sequence[str]) -> bool:
    """Whether the cell stands in quotation marks, rather than as a quoted word inside another cell."""
    start = re.escape(cell.replace('"', '""').partition("\n")[0])
    return any(map(re.compile(rf'[,;\t|] ?"{start}("([,;\t|]|\s*$)|\s*$)').search, lines))


def _are_words(cells: Sequence[str], separator: str) -> bool:
    return isinstance(from_cells(cells, separator)[0], str)
