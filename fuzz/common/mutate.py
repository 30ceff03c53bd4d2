"""Mutations that keep an input's structure, and so get past the first checks."""

import copy
import json

_ODD_VALUES = [
    *(None, True, False, 0, 1, 2, 3, -1, 0.5, 1e-29, 1e29, 1e-320, float("nan"), float("inf")),
    *(2**16, 2**24, 2**31 - 1, 2**32, 2**63, 10**400),
    *("", "a\nb", "\0", "\ud800", "..", "/", "~nobody-here", "x" * 300, "%d", "{0}", "("),
    *([], [[]], [0], [""], {}, {"a": 1}),
]


def mutate_json(data, random, words=()):
    """Change a few nodes of a JSON document. `words` are keys and strings that it may not hold yet."""
    try:
        root = [json.loads(data)]
    except (ValueError, RecursionError):
        return data
    for _ in range(random.choice([1, 1, 2, 3])):
        places = list(_places(root))
        (parent, key), (donor, donor_key) = random.choice(places), random.choice(places)
        values = [random.choice(_ODD_VALUES), _near(parent[key], random), donor[donor_key]]
        value = copy.deepcopy(random.choice([*values, random.choice(words)] if words else values))
        action = "replace" if parent is root else random.choice(["replace", "replace", "replace", "add", "remove"])
        if action == "replace":
            parent[key] = value
        elif action == "remove":
            del parent[key]
        elif isinstance(parent, list):
            parent.insert(key, value)
        else:
            parent[random.choice([*words, str(donor_key), _near(key, random)])] = value
    return json.dumps(root[0]).encode()


def mutate_header(data, random, reach):
    """Overwrite a number within the first `reach` bytes, which keeps every offset."""
    size = random.choice([1, 4, 8])
    at = random.randrange(max(1, min(reach, len(data))))
    old = int.from_bytes(data[at : at + size], "little")
    new = random.choice([0, 1, -1, old + 1, old - 1, 2 * old, old // 2, 1 << random.randrange(8 * size)])
    return data[:at] + (new % 256**size).to_bytes(size, "little") + data[at + size :]


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


def _near(value, random):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return random.choice([value + 1, value - 1, value * 2, value // 2, -value])
    if isinstance(value, str):
        at = random.randint(0, len(value))
        return value[:at] + random.choice(["", "\n", "0", "1", ".", "/"]) + value[at + 1 :]
    return random.choice([[value], value * 2 if isinstance(value, list) else {}])
