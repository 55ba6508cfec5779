"""Run atheris on one target: python -m fuzz TARGET SECONDS. An input may take one second."""

import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["beeos", "harness_runner"]):
    from .targets import TARGETS

name, seconds = sys.argv[1:]
target, samples = TARGETS[name]
with tempfile.TemporaryDirectory() as corpus:
    for number, sample in enumerate(samples):
        Path(corpus, str(number)).write_text(json.dumps(sample) + "\n")
    options = [f"-max_total_time={seconds}", "-timeout=1", "-verbosity=0", "-print_final_stats=1"]
    atheris.Setup([name, corpus, *options], target)
    atheris.Fuzz()
