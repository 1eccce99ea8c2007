"""Complete stored settings from the schema, so that a setting added later needs no migration of its own."""

from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python


def fill_defaults(values: Any, annotation: Any) -> Any:
    """Return the JSON `values` of type `annotation` with each absent field at its default, at any depth."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(values, list) and origin in (list, tuple):
        return [fill_defaults(item, arguments[0]) for item in values]
    if isinstance(values, dict) and origin is dict:
        return {key: fill_defaults(item, arguments[1]) for key, item in values.items()}
    if isinstance(values, dict) and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return _fill_model_defaults(values, annotation)
    if isinstance(values, dict | list):
        for argument in arguments:  # the members of a union, or the type inside `Annotated`
            values = fill_defaults(values, argument)
    return values


def _fill_model_defaults(values: dict[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    """Return `values` as they are if their discriminator selects another member of a union."""
    fields = model.model_fields
    for discriminator in {"kind", "name"} & fields.keys() & values.keys():
        if (choices := get_args(fields[discriminator].annotation)) and values[discriminator] not in choices:
            return values
    filled = dict(values)
    for name, field in fields.items():
        if name in values:
            filled[name] = fill_defaults(values[name], field.annotation)
        elif not field.is_required():
            filled[name] = to_jsonable_python(field.get_default(call_default_factory=True))
    return filled
