"""The one command for a machine with a GPU loses only the part that fails."""

import os
import time

from benchmarks.gpu import Parts


def test_a_part_that_dies_or_hangs_leaves_the_others():
    parts, hurried = Parts(limit_seconds=600), Parts(limit_seconds=0.1)
    assert parts.run("dies", os._exit, 1) is None
    assert parts.run("works", abs, -2) == 2
    assert hurried.run("hangs", time.sleep, 600) is None
    assert (parts.failed, hurried.failed) == (["dies"], ["hangs"])
