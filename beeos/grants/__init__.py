"""Verifying execution grants and boundary assertions."""

from ._keyset import KeySet
from ._verifier import Verifier

__all__ = ["KeySet", "Verifier"]
