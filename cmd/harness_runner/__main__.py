import sys
from pathlib import Path

if not __package__:  # run as a directory from a checkout
    root = Path(__file__).resolve().parents[2]
    sys.path[:1] = [str(root / part) for part in ("", "cmd", "internal")]

from harness_runner._cli import main

sys.exit(main())
