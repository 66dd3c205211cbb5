"""The base of every settings section, and its error messages."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from hfmarl.errors import UserError, suggest

SectionT = TypeVar("SectionT", bound="Section")
MAX_REPORTED_ERRORS = 8


class Section(BaseModel):
    """Frozen settings. A field's docstring becomes its comment in `hfmarl init`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def dotted_keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from dotted_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def validate(section: type[SectionT], values: Mapping[str, Any]) -> SectionT:
    """Build a section, or raise a UserError that names each wrong key and its mend."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        problems = [_describe(section, problem) for problem in error.errors()[:MAX_REPORTED_ERRORS]]
        raise UserError("\n".join(problems)) from None


def _describe(section: type[Section], problem: Mapping[str, Any]) -> str:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])[1:]
    value = problem["input"]
    if problem["type"] == "extra_forbidden":
        while isinstance(value, dict) and value:
            inner, value = next(iter(value.items()))
            key = f"{key}.{inner}"
        known = list(dotted_keys(section))
        same_name = [other for other in known if other.split(".")[-1] == key.split(".")[-1].lower()]
        return f"Unknown key {key}. {suggest(same_name[0] if len(same_name) == 1 else key, known)}"
    if problem["type"] == "model_type":
        inside = next(other for other in dotted_keys(section) if other.startswith(f"{key}."))
        return f"{key} is a section, not a value. Set a key inside it, such as {inside}."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if isinstance(value, dict):
        return f"{key}: {reason}." if key else f"{reason}."
    return f"{key} = {value!r:.80}: {reason}."
