"""The base of every group of settings."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

T = TypeVar("T")


class Settings(BaseModel):
    """Settings are immutable and refuse an unknown key. A field's docstring describes it."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def _split(value: object) -> object:
    if isinstance(value, str):
        return [item.strip(" \"'") for item in value.strip("[]").split(",") if item.strip()]
    return [value] if isinstance(value, int) else value


CommaList = Annotated[tuple[T, ...], BeforeValidator(_split)]
"""A list is written as a TOML array, or as `a,b,c` on the command line."""
