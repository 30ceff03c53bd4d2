"""Print a text's token ids, or with --decode the text of some ids."""

import argparse
import json
import re

from pronk.cli import flags
from pronk.errors import OptionError
from pronk.formats.text_file import read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP + "; or a tokenizer's own file")
    parser.add_argument("text", metavar="TEXT", nargs="?", help="by default, whatever is piped in")
    parser.add_argument("-f", "--file", metavar="FILE", help="read the text from a file")
    parser.add_argument("--revision", metavar="REF", help="a hub model's branch, tag or commit")
    parser.add_argument("--bos", action="store_true", help="begin with the start-of-text token")
    parser.add_argument("--no-special", action="store_true", help="treat special tokens' spellings as plain text")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--pieces", action="store_true", help="print a line for each token, with its text")
    output.add_argument("--count", action="store_true", help="print only the number of tokens")
    output.add_argument("--decode", action="store_true", help="the input is ids; print their text")


def run(args: argparse.Namespace) -> None:
    from pronk.model.checkpoint import open_tokenizer

    flags.one_of(**{"TEXT": args.text, "--file": args.file})
    tokenizer = open_tokenizer(args.model, revision=args.revision)
    text = read_text(args.file or "-") if args.text is None else args.text
    if args.decode:
        print(tokenizer.decode(_read_ids(text), special=not args.no_special))
        return
    ids = tokenizer.encode(text, bos=args.bos, special=not args.no_special)
    if args.pieces:
        for token in ids:
            piece = tokenizer.token_bytes(token).decode(errors="backslashreplace")
            print(token, json.dumps(piece, ensure_ascii=False), sep="\t")
    else:
        print(len(ids) if args.count else ids)


def _read_ids(text: str) -> list[int]:
    words = re.findall(r"[^\s,\[\]]+", text)
    for word in words:
        if not re.fullmatch(r"-?[0-9]{1,18}", word):
            raise OptionError(f"{word[:40]!r} is not a token id")
    return list(map(int, words))
