"""Results as Markdown."""

from statistics import median

_N_WORST = 5


def by_feature(names):
    features = [name.partition("/")[0] for name in names]
    return sorted(names, key=lambda name: features.index(name.partition("/")[0]))


def row(name, result):
    """`result` is a Result, or why there is none."""
    if isinstance(result, str):
        cells = ["Failed: " + " ".join(result.replace("|", "/").split()), *[""] * 6]
    else:
        cells = [result.work, _figure(result, result.ours), result.peer, _figure(result, result.theirs)]
        cells += [f"{result.ratio:.2f}x" if result.theirs else ""]
        cells += [f"{result.share:.0%} of {result.bound}" if result.limit else "", str(len(result.ours))]
    return f"| `{name}` | {' | '.join(cells)} |"


def report(results):
    lines = ["| Row | Work | pronk | Peer | Its result | Ratio | Limit | Rounds |", "|---|---|--:|---|--:|--:|---|--:|"]
    lines += [row(name, result) for name, result in results.items()]
    timed = {name: result for name, result in results.items() if not isinstance(result, str)}
    for title, measure, style in [("Lowest ratios", "ratio", "{:.2f}x"), ("Furthest from a limit", "share", "{:.0%}")]:
        worst = sorted((value, name) for name, result in timed.items() if (value := getattr(result, measure)))
        if worst:
            lines += ["", f"{title}: {', '.join(f'`{name}` {style.format(x)}' for x, name in worst[:_N_WORST])}."]
    if failed := [f"`{name}`" for name in results if name not in timed]:
        lines += ["", f"Failed: {', '.join(failed)}."]
    return "\n".join(lines)


def _figure(result, seconds):
    if not seconds:
        return ""
    value, unit = (result.rate(seconds), "tok/s") if result.tokens else (median(seconds), "s")
    if unit == "s" and value < 0.1:
        value, unit = 1000 * value, "ms"
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
