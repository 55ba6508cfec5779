"""A child process whose pipes cannot block each other, and which ends with all that it started."""

import sys

if sys.platform == "win32":
    from ._windows import Child
else:
    from ._posix import Child

__all__ = ["Child"]
