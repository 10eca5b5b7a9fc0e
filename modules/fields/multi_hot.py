"""Multi-hot fields, such as a film's genres."""

from prectr.modules.fields.base import Field


class MultiHotField(Field):
    """A row holds a bag of ids in no order, and its embedding is their mean.

    Replacement draws every id anew and keeps the bag's length. After masking, the feature to
    recover is a random one of the bag.
    """

    is_jagged = True
