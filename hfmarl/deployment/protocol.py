"""What a head and its devices say to each other. The head sends an order, and the device a reply."""

from typing import Annotated, Literal, TypeGuard, get_args

from pydantic import Field

from hfmarl.causal.readings import Readings
from hfmarl.causal.statistics import Columns, Moments
from hfmarl.deployment.codec import Header
from hfmarl.federation.schema import Schema
from hfmarl.runs.settings import Settings

Count = Annotated[int, Field(ge=0, lt=2**53)]
Survey = Literal["moments", "factors", "check", "refit"]
"""The tasks that all devices of a site must do over the same slots.

A check reads the factors from the policy's own episodes, and a refit, after drift, from random ones again.
"""
Task = Literal["wait", "train", "act"] | Survey


class Order(Header):
    """It has no field for noise, clipping, batch or site size: a device takes those from its own bundle.

    Its arrays, when `version` is set, are the segments and the `factors` of the device's followers.
    """

    serial: Count
    """Never falls, so that an old order sent again is refused."""
    task: Task
    first_slot: Count = 0
    received_to: Count = 0
    """Uploads that end at or before this slot need not be sent again."""
    progress: float = Field(0.0, ge=0, le=1)
    digest: str | None = Field(None, max_length=64)
    full_schema: Schema | None = None
    version: Count | None = None


class Upload(Header):
    kind: Literal["change"] | Survey
    first_slot: Count
    end_slot: Count
    version: Count = 0


class Reply(Header):
    """Everything that leaves a device. Each field follows from orders and the public schedule, never from episodes."""

    next_slot: Count
    digest: str | None = Field(max_length=64)
    version: Count | None
    closed_task: Count | None
    """The first slot of the last survey that this device finished or missed."""
    refused: bool = False
    exhausted: bool = False
    """Its privacy budget has no room for another upload."""
    held_ms: Count = 0
    """How long this reply waited for an upload, which the head's own clock shows it too."""
    upload: Upload | None = None


def is_survey(task: str) -> TypeGuard[Survey]:
    return task in get_args(Survey)


def upload_shapes(kind: str, followers: int, columns: Columns, schema: Schema | None) -> dict[str, tuple[int, ...]]:
    """The arrays of each kind of upload. Each is noised, or computed from noised and public values."""
    if kind == "moments" or schema is None:
        return Moments.shapes(followers, columns)
    if is_survey(kind):
        return Readings.shapes(followers, len(schema.factors))
    return {segment.name: (followers, segment.size) for segment in schema.segments}


def survey_slots(kind: Survey, first_slot: int, settings: Settings, *, joins_late: bool) -> range:
    episodes = {
        "moments": settings.discovery.episodes,
        "factors": settings.adapt.episodes if joins_late else settings.discovery.factor_episodes,
        "check": settings.train.episodes,
        "refit": settings.adapt.episodes,
    }
    return range(first_slot, first_slot + episodes[kind])
