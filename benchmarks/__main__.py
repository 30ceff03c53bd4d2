"""Time every feature through every interface, beside its peer or its limit. Prints a Markdown table.

python -m benchmarks                          all rows
python -m benchmarks load server              those whose names hold either word
python -m benchmarks --results FILE.jsonl     keep the results, and skip the rows that the file already has

The first run writes about 5 GB of models to pronk's cache folder. GPUs and clusters have their own commands.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.limits import describe_machine
from benchmarks.suite import table
from benchmarks.suite.runner import GROUPS, read_results, run_rows
from pronk.jit.cores import usable_cores


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="parts of the names of rows")
    parser.add_argument("--list", action="store_true", help="only name the rows")
    parser.add_argument("--results", type=Path, metavar="FILE")
    parser.add_argument("--rounds", type=int, help="for every row (5, or fewer for the slow ones)")
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()
    names = [name for group in GROUPS for name in group if any(word in name for word in args.words or [""])]
    if not names:
        parser.error("no row has such a name; see --list")
    if args.list:
        print(*table.by_feature(names), sep="\n")
        return 0
    print(describe_machine(args.threads), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path = args.results or Path(folder, "results.jsonl")
        run_rows(names, path, args.threads, args.rounds)
        found = read_results(path)
    results = {name: found[name] for name in table.by_feature(names)}
    print(table.report(results))
    return any(isinstance(result, str) for result in results.values())


sys.exit(main())
