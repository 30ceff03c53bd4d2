"""A job to time: pull JSON from short documents under shared instructions. With pronk's two ways of doing it."""

import json
import random
import tempfile
from pathlib import Path

import pronk
from benchmarks.rig import command

MAX_TOKENS = 96
FIELDS = {"name": "string", "age": "integer", "city": "string", "occupation": "string", "employer": "string"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}
INSTRUCTIONS = """\
You turn short profiles into database records. Read the profile and answer with one JSON object and nothing else.
The object has these fields:
- name: the person's full name
- age: their age in years, as a number
- city: the city where they live now
- occupation: their job, in lower case
- employer: the organisation that they work for
Copy each value exactly as the profile spells it. Do not guess, and leave out everything else that the profile says.
For example: {"name": "Ada Byrne", "age": 36, "city": "Cork", "occupation": "surveyor", "employer": "Lee Maps"}"""

# Made-up people, from model-written parts.
_PARTS = {
    "first": "Maria Tomasz Aisha Kenji Olga Samuel Priya Lucas Ingrid Omar Chloe Mateo",
    "last": "Gonzalez Novak Khan Tanaka Petrov Okafor Sharma Martin Larsen Haddad Dubois Rossi",
    "city": "Lisbon Toronto Nairobi Osaka Bergen Denver Lyon Melbourne Krakow Santiago",
    "occupation": "nurse architect electrician translator chemist baker pilot accountant librarian engineer",
    "brand": "Northwind Bluebell Ironbridge Solstice Redwood Harbour Meridian Juniper",
    "trade": "Group Partners Industries Services Works",
}
_FACTS = [
    "{name}, {age}, works as a {occupation} at {employer} and lives in {city}.",
    "Our guest this week is {name} of {employer}. The {age}-year-old {occupation} has made {city} home.",
    "{name} moved to {city} last spring to join {employer} as a {occupation}, and has just turned {age}.",
]
_ASIDES = [
    "Colleagues speak of a calm manner and an eye for detail.",
    "Weekends are spent cycling along the river or repairing old radios.",
    "A recent project finished two months early and well under budget.",
    "Next year should bring an evening course in photography.",
    "The morning commute takes about twenty minutes by tram.",
    "Friends say that the best part of any visit is the home-made bread.",
]


def make_documents(count, seed):
    """Each is (messages, the right record)."""
    rng = random.Random(seed)
    for _ in range(count):
        part = {name: rng.choice(words.split()) for name, words in _PARTS.items()}
        record = {"name": f"{part['first']} {part['last']}", "age": rng.randint(21, 69), "city": part["city"]}
        record |= {"occupation": part["occupation"], "employer": f"{part['brand']} {part['trade']}"}
        text = " ".join([rng.choice(_FACTS).format(**record), *rng.sample(_ASIDES, rng.randint(1, 3))])
        yield make_messages(text), record


def make_messages(text):
    return [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": text}]


def generate_many(model):
    def extract(conversations):
        options = {"constraint": pronk.JsonSchema(SCHEMA), "temperature": 0, "max_tokens": MAX_TOKENS}
        prompts = map(model.template.encode, conversations)
        return [out.text for out in model.generate_many(prompts, progress=False, **options)]

    return extract


def batch_command(path, threads):
    def extract(conversations):
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            source.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
            flags = ["--json-schema", json.dumps(SCHEMA), "-t", 0, "--max-tokens", MAX_TOKENS, "--threads", threads]
            command("batch", path, source, output, *flags)
            rows = sorted(map(json.loads, output.read_text().splitlines()), key=lambda row: row["line"])
        return [row["response"]["body"]["choices"][0]["message"]["content"] for row in rows]

    return extract
