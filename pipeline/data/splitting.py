"""How a prepared folder's rows were split, which training and the report follow."""

from collections.abc import Sequence
from operator import not_

from pydantic import BaseModel, Field

SPLITS = ("train", "valid", "test", "unlabelled")


class Splitting(BaseModel, frozen=True):
    description: str = ""
    """How the rows were split, and why."""
    column: str | None = None
    """The column that tells when each row was logged."""
    is_random: bool = True
    """Whether the validation rows are drawn at random from the same rows as the training rows."""
    has_moments: bool = False
    """Whether the rows hold the time or number by which they were split."""
    is_timed: bool = False
    """Whether the moments, or else the rows' numbers, are in the order of time."""
    is_calendar: bool = False
    """Whether the moments are seconds since 1970."""
    is_grouped: bool = False
    """Whether rows with one moment share an outcome."""
    weighs_copies: bool = False
    """Whether the stored weights make the copies of a row count as one."""
    balanced: Sequence[str] = ()
    """The inputs whose values each have a fixed share of clicks, so that a value's other rows give
    a row's label away."""
    refitted: Sequence[str] = ()
    """The splits that a model learns too, once it has been measured on them."""
    is_known_to_sources: bool = Field(default=False, exclude_if=not_)
    """Whether a source that the run reuses has learnt some of the training rows."""


AT_RANDOM = Splitting()
