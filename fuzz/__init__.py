"""Fuzz targets for pronk's parsers: `python -m fuzz TARGET --seconds N`, which needs `pip install atheris`.

Each module here is one target. It defines:

- `seeds()`, which gives valid inputs as bytes;
- `run(data, folder)`, which hands one input to pronk, and may write files into the empty `folder`;
- optionally `mutate(data, random)`, which changes an input but keeps its structure; see `common/mutate.py`.

`run` must return or raise a `pronk.Error` of one line. Anything else is a finding, as is a hang or a large allocation.
"""

import pkgutil
import tempfile
from pathlib import Path
from unittest.mock import patch

from pronk.errors import Error

TARGETS = [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg and module.name != "__main__"]


def attempt(target, data):
    """The error by which pronk refused the input, or None if it was accepted."""
    offline = patch("pronk.formats.hub.fetch", side_effect=Error("offline"))  # a mutated path may look like a hub id
    with offline, tempfile.TemporaryDirectory(prefix="pronk-fuzz-") as folder:
        try:
            target.run(data, Path(folder))
        except Error as error:
            assert "\n" not in str(error), "a message of several lines"
            return error
    return None
