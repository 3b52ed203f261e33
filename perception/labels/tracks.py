"""Instance ids that do not follow an object from frame to frame."""

FIRST_MADE_UP_ID = 2**30
"""Objects that no instance mask paints get ids that count up from here, anew in each capture."""


def is_track(instance_id: int | None) -> bool:
    """Whether an id is the source's own for an object, and so may be the same in other frames."""
    return instance_id is not None and 0 <= instance_id < FIRST_MADE_UP_ID
