"""Markdown tables that print each row as it is measured."""

from collections.abc import Iterator

#: The header comes first. A string is a note, which goes under the table.
Rows = Iterator[list[str] | str]


def microseconds(seconds: float) -> str:
    return f"{1e6 * seconds:,.{1 if seconds < 1e-4 else 0}f}"


def scientific(error: float) -> str:
    if error == 0:
        return "0"
    return f"{error:.1e}".replace("e-0", "e-").replace("e+0", "e").replace("nan", "NaN")


def failure(name: str, error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0]
    return f"{name} fails with {type(error).__name__}: {cause}"


def print_table(title: str, rows: Rows) -> None:
    header = next(rows)
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    notes = []
    for row in rows:
        if isinstance(row, str):
            notes.append(row)
        else:
            print(f"| {' | '.join(row)} |", flush=True)
    if notes:
        print("", *(f"- {note}" for note in dict.fromkeys(notes)), sep="\n", flush=True)
