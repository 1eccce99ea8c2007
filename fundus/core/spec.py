"""The pydantic base class of all settings."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from fundus.core.errors import UserError

AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Spec(BaseModel):
    """An immutable model that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Any, source: str = "the configuration") -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            messages = "\n".join(f"  {_format_validation_error(detail, values)}" for detail in error.errors()[:8])
            raise UserError(f"Cannot use {source}:\n{messages}") from None


def _format_validation_error(detail: Any, values: Any) -> str:
    key = _format_key(detail["loc"], values)
    if detail["type"] == "extra_forbidden":
        return f"{key}: unknown key"
    if detail["type"] == "missing" or detail["input"] is None:
        return f"{key}: needs a value; give {key}=..."
    if detail["type"] == "string_type":
        return f"{key}: {detail['input']!r} was not read as text; put it in quotes"
    if detail["type"] == "value_error":
        return f"{key}: {detail['ctx']['error']}".removeprefix(": ")
    return f"{key}: {detail['msg']} (got {detail['input']!r})"


def _format_key(location: tuple[Any, ...], values: Any) -> str:
    """Return the dotted config key for `location`, without the tags that pydantic adds for unions."""
    segments = []
    for depth, segment in enumerate(location, 1):
        if isinstance(values, dict) and segment not in values and depth < len(location):
            continue
        if isinstance(values, dict):
            values = values.get(segment)
        elif isinstance(values, list) and isinstance(segment, int):
            values = values[segment]
        else:
            break
        segments.append(str(segment))
    return ".".join(segments)
