import os
import subprocess
import sys
from importlib.metadata import version

import pytest

LOSES_THE_RACE = """
import pathlib
import sys

import numpy as np

import pyrocrl.estimators
from pyrocrl.diagnostics.export import container

assert "arviz" not in sys.modules  # so the workers and ranks of a fit never touch the stamp
rename = pathlib.Path.replace


def after_a_rival(scratch, stamp):
    rename(scratch, stamp)
    print("lost")
    return rename(scratch, stamp)


pathlib.Path.replace = after_a_rival
print(container({"posterior": ({"a": (["draw"], np.ones(3))}, {})})["posterior"]["a"].shape)
"""


@pytest.mark.skipif(not version("arviz").startswith("0."), reason="only ArviZ 0.23 writes a stamp file")
def test_a_process_that_loses_the_race_for_the_daily_stamp_gets_its_draws(tmp_path):
    empty_home = {**os.environ, "HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / ".cache")}
    run = subprocess.run([sys.executable, "-c", LOSES_THE_RACE], env=empty_home, capture_output=True, text=True)
    assert run.stdout.splitlines() == ["lost", "(1, 3)"], run.stderr
