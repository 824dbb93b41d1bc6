"""`resumable`. This module imports torch and the frameworks only when it is called."""

import os
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from ..validation import make_value_error, parse_bool


def resumable[T](
    trainer: T,
    save_every: int | timedelta | None = None,
    *,
    name: str | None = None,
    folder: str | os.PathLike[str] | None = None,
    same_samples: bool = False,
    accept_changes: Iterable[str] = (),
) -> T:
    """Return the trainer, whose `fit` or `train` now saves checkpoints and resumes at the exact next batch.

    Args:
        trainer: A `Trainer` of Lightning or of transformers.
        save_every: A number of optimizer steps, or a duration. By default, saving takes about 1% of the time.
        name: Distinguishes the trainings of one task. Only one may have none.
        folder: A path or URL that all nodes can access, instead of the task's own. Later executions resume from it.
        same_samples: Allow a loader that gives every rank the same samples. transformers always divides them itself.
        accept_changes: What may differ from the checkpoint. The error for a difference has its name.

    Example:
        resumable(lightning.Trainer(**lightning_args(), max_epochs=3)).fit(model, loader)
    """
    from ..checkpoint.identity import parse_accepted_changes
    from ..checkpoint.save_scheduler import parse_save_interval
    from .resumable_run import ResumeOptions

    options = ResumeOptions(
        parse_save_interval(save_every),
        name,
        folder,
        parse_bool("same_samples", same_samples),
        parse_accepted_changes(accept_changes),
    )
    packages = {base.__module__.partition(".")[0] for base in type(trainer).__mro__}
    adapter: Any
    if hasattr(trainer, "fit") and packages & {"lightning", "pytorch_lightning"}:
        from . import lightning_resume as adapter
    elif hasattr(trainer, "get_batch_samples") and "transformers" in packages:
        from . import transformers_resume as adapter
    else:
        raise make_value_error(
            "trainer", trainer, "a Trainer of Lightning or transformers (other loops have `Checkpoints.steps`)"
        )
    adapter.make_resumable(trainer, options)
    return trainer
