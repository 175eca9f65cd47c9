"""Results as Markdown tables, ready for the docs."""


def print_table(rows):
    """Print each dict as it arrives, and return them all."""
    seen = []
    for row in rows:
        if not seen:
            print("| " + " | ".join(row) + " |\n|" + " --- |" * len(row))
        print("| " + " | ".join(map(cell, row.values())) + " |", flush=True)
        seen.append(row)
    return seen


def cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
