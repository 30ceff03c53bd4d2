"""A PEFT adapter's config and weights, applied to a request and merged."""

import json

from fuzz.common.adapters import peft_files
from fuzz.common.models import model_folder, step_on_reference, write_files
from fuzz.common.mutate import mutate_json


def mutate(data, random):
    return mutate_json(data, random, ["use_dora", "use_rslora", "F16", "base_model.model.lm_head.weight"])


def seeds():
    return [json.dumps(peft_files(dora)).encode() for dora in (False, True)]


def run(data, folder):
    write_files(folder, data)
    step_on_reference(model_folder("phi3"), adapters={"a": folder}, merge=folder)
