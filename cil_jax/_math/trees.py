"""The one type that has to stay open."""

from typing import Any

Tree = Any  # An array, or nested dicts of arrays, whose structure only its method knows.
