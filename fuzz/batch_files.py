"""A batch job's input, which must end with one row for each line; then the same bytes as an earlier run's output."""

import json
from contextlib import suppress

from fuzz.common.mutate import mutate_json
from fuzz.request_bodies import BODIES, WORDS, tiny_model
from pronk.errors import Error
from pronk.server.batch import Batch


def mutate(data, random):
    lines = data.split(b"\n")
    at = random.randrange(len(lines))
    lines[at] = mutate_json(lines[at], random, [*WORDS, "id", "custom_id", "body", "url", "prompt"])
    return b"\n".join(lines)


def seeds():
    lines = [{"custom_id": "a", "method": "POST", "url": url, "body": body} for url, body in BODIES]
    lines.append({"id": "batch_req_1_0", "line": 1, "error": None, "fingerprint": ""})
    return [f'{json.dumps(line)}\n{{"id": 1, "prompt": "a"}}\n'.encode() for line in lines]


def run(data, folder):
    source, output = folder / "in", folder / "out"
    source.write_bytes(data)
    with Batch(source, output, job="", defaults={"max_tokens": 2}) as batch:
        try:
            batch.run(tiny_model(), width=2)
        except Error as error:
            raise AssertionError("a line ended the job") from error
    assert len([json.loads(row) for row in output.read_bytes().splitlines()]) == batch.total
    with Batch(source, output, job="", defaults={"max_tokens": 2}) as again:
        assert again.n_resumed == batch.total
    output.write_bytes(data)
    with suppress(Error), Batch(source, output, job=""):
        return
    assert output.read_bytes() == data
