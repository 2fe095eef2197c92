"""The base class of a group of config keys, and the types of their values."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


def _positive_or_minus_one(value: int) -> int:
    if value < 1 and value != -1:
        raise ValueError("it must be positive, or -1")
    return value


def _regular_expression(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return text


Count = Annotated[int, Field(ge=0, lt=2**31)]
Size = Annotated[int, Field(gt=0, lt=2**31)]
SizeOrAuto = Annotated[int, Field(lt=2**31), AfterValidator(_positive_or_minus_one)]
# The limits of sizes are far above any model's or job's, and catch a slip of a few zeros.
Length = Annotated[int, Field(gt=0, le=2**24)]  # Of a row, or of a table of tokens.
Width = Annotated[int, Field(gt=0, le=2**20)]
Heads = Annotated[int, Field(gt=0, le=2**14)]
Shards = Annotated[int, Field(le=2**20), AfterValidator(_positive_or_minus_one)]
MAX_ROWS = 2**20
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Dtype = Literal["bfloat16", "float32"]
Patterns = list[Annotated[str, Field(max_length=200), AfterValidator(_regular_expression)]]


class Keys(BaseModel):
    """A group of keys. Its docstring is its title in the help, and each key's is its meaning."""

    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )
