"""Turn the commonest items of a model's stream into deltas without running any Python.

`Skim(shape, lists, emit)` is called with an item. If the item has the shape, its piece of text is
appended to each list and emitted, and the call returns True. Otherwise nothing happens.
Looking at an item runs none of its code, so a call raises only what `emit` raises.

A shape is a dict of the fields that matter. It fits a dict or a pydantic model, and its values are:

- `str`, for the piece, which may be any string but the empty one
- None, for a field that is absent, None, False, 0 or empty
- a string or a whole number, which the field must equal
- another shape, or a list of one shape for a list of one element
"""

from pyobserver._core import Skim, fields_or_else

__all__ = ["Skim", "fields_or_else"]
