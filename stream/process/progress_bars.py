"""Progress bars, shown only on a terminal."""

from collections.abc import Iterable
from typing import Never

from tqdm import tqdm


def create_progress_bar(description: str, total: int, unit: str = "row") -> tqdm[Never]:
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=True,
        disable=None,
        delay=0.5,
        leave=False,
    )


def track_training_progress(steps: range) -> Iterable[int]:
    """Yield `steps`, advancing a progress bar after each."""
    with create_progress_bar("Training", len(steps), "step") as progress_bar:
        for step in steps:
            yield step
            progress_bar.update()
