"""Models to and from the records of the saved format."""

from earlyvote.saving.facts import describe, wanted_columns
from earlyvote.saving.files import load, save

__all__ = ["describe", "load", "save", "wanted_columns"]
