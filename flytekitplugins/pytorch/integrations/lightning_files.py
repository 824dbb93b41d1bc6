"""Keeps the files of Lightning's ModelCheckpoint and CSVLogger usable after a resume."""

import csv
import os
from pathlib import Path
from typing import Any

from .resumable_run import ResumableRun, copy_if_missing


def save_best_checkpoints(trainer: Any, run: ResumableRun, directory: Path) -> dict[int, dict[str, Any]]:
    """Add each ModelCheckpoint's best file to `directory`. Return its name and score by the callback's index."""
    best_by_callback = {}
    for index, callback in enumerate(trainer.checkpoint_callbacks):
        if getattr(callback, "monitor", None) and callback.best_model_path and "://" not in callback.best_model_path:
            name = os.path.relpath(callback.best_model_path, callback.dirpath)
            best_by_callback[index] = {"name": name, "score": callback.best_model_score}
            run.carry_along(callback.best_model_path, directory / f"best-{index}")
    return best_by_callback


def restore_best_checkpoints(trainer: Any, run: ResumableRun) -> None:
    if (best_by_callback := run.metadata.pop("best", None)) is None:
        return
    for index, callback in enumerate(trainer.checkpoint_callbacks):
        if run.loaded_directory and index in best_by_callback:
            _restore_best_checkpoint(run, callback, best_by_callback[index], run.loaded_directory / f"best-{index}")
    run.group.barrier()  # Any rank may open the files next.


def _restore_best_checkpoint(run: ResumableRun, callback: Any, stored: dict[str, Any], file: Path) -> None:
    """A ModelCheckpoint forgets its best model if its `dirpath` changes, as a temporary directory does."""
    path = os.path.join(callback.dirpath, stored["name"])
    if run.owns_local_directory:
        copy_if_missing(file, path)
    if callback.best_model_path != path or not callback.best_k_models:
        callback.best_k_models = {path: stored["score"]}
    callback.best_model_path, callback.best_model_score = path, stored["score"]
    worst_path = (max if callback.mode == "min" else min)(callback.best_k_models, key=callback.best_k_models.get)
    callback.kth_best_model_path, callback.kth_value = worst_path, callback.best_k_models[worst_path]


def continue_csv_logs(trainer: Any) -> None:
    """A CSVLogger must know the columns of a restored file to append to it."""
    for logger in trainer.loggers:
        writer = vars(logger).get("_experiment")
        if "metrics_keys" in getattr(writer, "__dict__", ()) and os.path.isfile(path := writer.metrics_file_path):
            with open(path, newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])
