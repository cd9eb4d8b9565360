"""The release number, and where the package lies."""

from pathlib import Path

__version__ = "0.4.0"
PACKAGE = Path(__file__).parents[1]
