"""Plain-text tables."""

from collections.abc import Iterable, Sequence


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Control characters, which a model file may hold, are shown as escapes and never sent to the terminal."""
    cells = [["".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def size_text(n_bytes: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if n_bytes >= size:
            return f"{n_bytes / size:,.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{n_bytes:.0f} B"
