"""The base of every group of settings."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

T = TypeVar("T")


class Settings(BaseModel):
    """Immutable values that refuse an unknown key. The docstring under a field describes it."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def _split(value: object) -> object:
    if isinstance(value, str):
        return [item.strip(" \"'") for item in value.strip("[]").split(",") if item.strip()]
    return [value] if isinstance(value, int) else value


CommaList = Annotated[tuple[T, ...], BeforeValidator(_split)]
"""A TOML array, or `a,b,c` on the command line."""
