"""The `flyte-pytorch` command. Only what reads tensors imports torch."""

import os
import pickle
import posixpath
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import fsspec
from tqdm import tqdm

from .errors import StorageError
from .job_context import get_ambient_job_context
from .repository import discovery, files
from .repository.file_index import FileIndex, merge_indexes, read_indexes
from .repository.generations import read_generation
from .repository.integrity import verify_checkpoint
from .repository.layout import CheckpointRepository, MismatchError
from .repository.manifest import CorruptionError, Manifest
from .repository.output_layout import drop_superseded
from .storage import normalize_location, redact_url
from .version import VERSION

if TYPE_CHECKING:
    from .checkpoint.stored_weights import Weights

_MAX_LISTED_FILES = 20

_path_argument = click.argument("path")
_name_option = click.option("--name", help="The training, if PATH has several.")
_step_option = click.option("--step", help='A step that has been kept, or "best". By default the latest.')
_rank_option = click.option("--rank", type=click.IntRange(0), help="Whose model, if the ranks had different ones.")


@click.group()
@click.version_option(VERSION)
def main() -> None:
    """Tools for PyTorch tasks on Flyte."""


@main.group()
def checkpoint() -> None:
    """Read checkpoints from outside a task.

    PATH is a checkpoint, a training's directory, or the directory above that, as a local path or an fsspec URL.
    """


@checkpoint.command("list")
@_path_argument
@_name_option
def list_command(path: str, name: str | None) -> None:
    """List the complete checkpoints."""
    rows = [("NAME", "STEP", "KIND", "PATH")]
    with _translate_errors(path):
        for training, checkpoint_path in discovery.list_checkpoints(*_open_location(path), name):
            try:
                manifest = training.read_manifest(checkpoint_path)
                step, kind = str(manifest["step"]), _describe_kind(manifest)
            except CorruptionError:
                step, kind = "?", "corrupt"
            rows.append((discovery.get_training_name(training), step, kind, redact_url(checkpoint_path)))
    _print_table(rows)


@checkpoint.command("show")
@_path_argument
@_name_option
@_step_option
@_rank_option
def show_command(path: str, name: str | None, step: str | None, rank: int | None) -> None:
    """Describe a checkpoint, its weights and its files."""
    with _open_checkpoint(path, name, step) as (repository, checkpoint_path, manifest):
        writer = manifest.get("writer")
        fields = {
            "Path": redact_url(checkpoint_path),
            "Step": manifest["step"],
            "Kind": _describe_kind(manifest),
            "Format": manifest["format"],
            "World size": manifest.get("world_size") or len(manifest.get("indexes", ())) or "",
            "Written by": writer and "run {run_id}, attempt {attempt}, round {round}".format_map(writer),
            "Best score": manifest.get("best", {}).get("score", ""),
            "Inputs": ", ".join(f"{key}={value}" for key, value in manifest.get("inputs", {}).items()),
            "Entries": ", ".join(manifest.get("entries", ())),
        }
        _print_table([(label, str(value)) for label, value in fields.items() if value not in ("", None)])
        if files.has_folder(manifest):
            _print_files("Files", files.list_folder_sizes(repository, checkpoint_path, manifest))
        elif "mirror" in manifest:
            _print_files("Files", read_generation(repository, checkpoint_path, manifest).file_sizes)
        if manifest.keys() & {"entries", "indexes", "optimizers"}:
            with _open_weights(repository, checkpoint_path, manifest, rank, None) as weights:
                click.echo(
                    f"\nWeights: {len(weights):,}, {_format_size(sum(item.nbytes for item in weights.values()))}"
                )
                _print_table([(key, str(item.dtype), str(list(item.shape))) for key, item in weights.items()], "  ")
        if "output" in manifest:
            _print_files("Output files", _read_output_index(repository, checkpoint_path, manifest).file_sizes)


@checkpoint.command("verify")
@_path_argument
@_name_option
def verify_command(path: str, name: str | None) -> None:
    """Compare every byte with its checksum. The exit status is 1 if a checkpoint is corrupt."""
    has_corruption = False
    with _translate_errors(path):
        for repository, checkpoint_path in discovery.list_checkpoints(*_open_location(path), name):
            try:
                manifest = repository.read_manifest(checkpoint_path)
                with _create_progress_bar("Verifying") as bar:
                    verify_checkpoint(repository, checkpoint_path, manifest, bar.update)
                    if manifest["format"] == 1:
                        with _open_weights(repository, checkpoint_path, manifest, None, None) as weights:
                            for stored in weights.values():
                                bar.update(stored.read().nbytes)
                result = "intact" if manifest["format"] > 1 else "has readable weights. Format 1 has no checksums"
            except CorruptionError as error:
                has_corruption, result = True, f"corrupt: {error}"
            _print_table([(f"{redact_url(checkpoint_path)}:", result)])
    if has_corruption:
        raise SystemExit(1)


@checkpoint.command("export")
@_path_argument
@click.argument("destination")
@_name_option
@_step_option
@_rank_option
@click.option(
    "--format",
    "export_format",
    type=click.Choice(["safetensors", "dcp", "files", "output"], case_sensitive=False),
    default="safetensors",
    show_default=True,
    help="dcp is torch.distributed.checkpoint's. files are those of `resumable`, `FolderCheckpoints` or a persistent "
    "directory, and output those of `output_folder()`.",
)
def export_command(
    path: str, destination: str, name: str | None, step: str | None, rank: int | None, export_format: str
) -> None:
    """Write the model's weights, or a checkpoint's files, to the new local path DESTINATION."""
    target = Path(destination).expanduser().absolute()
    if "://" in destination or os.path.lexists(target):
        raise click.BadParameter("It must be a local path that does not exist yet.", param_hint="DESTINATION")
    with _open_checkpoint(path, name, step) as (repository, checkpoint_path, manifest):
        target.parent.mkdir(parents=True, exist_ok=True)
        # After an error, no partial result remains.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as directory:
            result = Path(directory, "result")
            if export_format in ("files", "output"):
                _export_files(repository, checkpoint_path, manifest, result, is_output=export_format == "output")
            else:
                from .checkpoint.weight_export import write_distributed_checkpoint, write_safetensors

                write = write_safetensors if export_format == "safetensors" else write_distributed_checkpoint
                with (
                    _open_weights(repository, checkpoint_path, manifest, rank, Path(directory)) as weights,
                    _create_progress_bar("Exporting", sum(stored.nbytes for stored in weights.values())) as bar,
                ):
                    write(weights, result, bar.update)
            result.rename(target)
    _print_table([(f"Exported step {manifest['step']} of {redact_url(checkpoint_path)} to {target}",)])


def _export_files(
    repository: CheckpointRepository, path: str, manifest: Manifest, result: Path, is_output: bool
) -> None:
    if is_output and "output" not in manifest:
        raise MismatchError("has no output files.")
    if not (is_output or files.has_folder(manifest) or "mirror" in manifest):
        raise MismatchError("has weights, and no files of its own. Use --format safetensors, dcp or output.")
    result.mkdir()
    if is_output or "mirror" in manifest:
        index = (_read_output_index if is_output else read_generation)(repository, path, manifest)
        with _create_progress_bar("Exporting", sum(index.file_sizes.values())) as bar:
            return files.download_index(repository, path, index, result, bar.update)
    with _create_progress_bar("Exporting", sum(files.list_folder_sizes(repository, path, manifest).values())) as bar:
        files.download_folder(repository, path, manifest, result, on_progress=bar.update)


def _read_output_index(repository: CheckpointRepository, path: str, manifest: Manifest) -> FileIndex:
    indexes = read_indexes(repository, path, manifest["output"]["indexes"])
    return merge_indexes([drop_superseded(index, manifest["output"]["superseded"]) for index in indexes])


def _open_location(path: str) -> tuple[Any, str]:
    path = normalize_location(path)
    if posixpath.basename(path) == "manifest.json":
        path = posixpath.dirname(path)
    if "::" in path:  # A chained URL, such as one into an archive.
        return fsspec.url_to_fs(path)
    return get_ambient_job_context().get_filesystem(path), path


@contextmanager
def _open_checkpoint(
    path: str, name: str | None, step: str | None
) -> Iterator[tuple[CheckpointRepository, str, Manifest]]:
    with _translate_errors(path):
        repository, path = discovery.select_checkpoint(*_open_location(path), name, discovery.parse_step_selector(step))
    with _translate_errors(path):
        yield repository, path, repository.read_manifest(path)


@contextmanager
def _open_weights(
    repository: CheckpointRepository, path: str, manifest: Manifest, rank: int | None, scratch_directory: Path | None
) -> Iterator["Weights"]:
    """Only a framework's checkpoint needs `scratch_directory`."""
    from .checkpoint.reader import PerRankStateError
    from .checkpoint.stored_weights import open_weights

    try:
        with _create_progress_bar(
            "Downloading", is_shown=files.has_folder(manifest) and "entries" not in manifest
        ) as bar:
            weights = open_weights(repository, path, manifest, scratch_directory or Path(), rank, bar.update)
        yield weights
    except PerRankStateError as error:
        advice = "Pass --rank to select one rank's model." if rank is None else "Load it in a task, at that world size."
        raise MismatchError(f"{error.problem}. {advice}") from None


@contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    try:
        yield
    except CorruptionError as error:
        raise click.ClickException(_escape(f"The checkpoint {redact_url(path)} is corrupt: {error}")) from None
    except MismatchError as error:
        raise click.ClickException(_escape(f"The checkpoint {redact_url(path)} {error}")) from None
    except BrokenPipeError:
        raise  # click ends quietly, as after `| head`.
    except (OSError, ValueError, ImportError, StorageError, pickle.UnpicklingError) as error:
        raise click.ClickException(_escape(str(error).replace(path, redact_url(path)))) from None


def _create_progress_bar(description: str, total_bytes: int | None = None, is_shown: bool = True) -> tqdm:
    return tqdm(
        desc=description,
        total=total_bytes,
        unit="B",
        unit_scale=True,
        leave=total_bytes is not None,
        disable=not is_shown,
    )


def _describe_kind(manifest: Manifest) -> str:
    if "score" in manifest:
        return f"best, score {manifest['score']:g}"
    if "mirror" in manifest:
        return "persistent directory"
    return "files" if files.has_folder(manifest) and "entries" not in manifest else "training"


def _format_size(byte_count: int) -> str:
    return str(tqdm.format_sizeof(byte_count, "B")) if byte_count >= 1000 else f"{byte_count}B"


def _print_files(title: str, sizes: dict[str, int]) -> None:
    click.echo(f"\n{title}: {len(sizes):,}, {_format_size(sum(sizes.values()))}")
    _print_table([(path, _format_size(sizes[path])) for path in sorted(sizes)[:_MAX_LISTED_FILES]], "  ")
    if len(sizes) > _MAX_LISTED_FILES:
        click.echo(f"  and {len(sizes) - _MAX_LISTED_FILES:,} more")


def _print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    rows = [list(map(_escape, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _escape(text: str) -> str:
    """A stored name must not control the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
