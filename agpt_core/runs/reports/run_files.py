"""Copying a run's checkpoint or sample out of the store, without overwriting any other file."""

from pathlib import Path

from agpt_core.base.errors import InputError
from agpt_core.experiment.plan import Plan, input_paths
from agpt_core.models.checkpoint import MGPT_SUFFIXES, TRAINER_PREFIX, Checkpoint, read_checkpoint
from agpt_core.models.huggingface import save_huggingface
from agpt_core.models.mgpt import check_writable
from agpt_core.runs.store.lookup import model_of, sample_of
from agpt_core.runs.store.records import Run
from agpt_core.text.records import read_record, write_with_record


def check_target(path: Path, *, force: bool) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path} is a folder, or its folder is missing.", "Name a file to write.")
    if path.exists() and not force:
        raise InputError(
            f"{path} exists already.", "Pick another name, or overwrite it with --force."
        )


def check_output(plan: Plan, path: Path, *, force: bool) -> None:
    """Before a run starts, refuse an `--out` inside its corpus, or one unfit for its model."""
    config = plan.runs[0].config
    for source in input_paths(plan) - {Path(config.init or "")}:
        if path.resolve().is_relative_to(source.resolve()):
            raise InputError(
                f"Writing {path} would change the corpus {source}.", "Write it elsewhere."
            )
    check_target(path, force=force)
    if config.until == "eval" and path.suffix in MGPT_SUFFIXES:
        check_writable(config.model)


def export_checkpoint(run: Run, path: Path, *, mgpt: bool = False) -> None:
    """The weights and their description, without the optimizer's state."""
    source = read_checkpoint(model_of(run).path)
    weights = {k: v for k, v in source.tensors.items() if not k.startswith(TRAINER_PREFIX)}
    checkpoint = Checkpoint(source.description, weights, source.path)
    if mgpt:
        checkpoint.save_mgpt(path)
    else:
        checkpoint.save(path)


def export_huggingface(run: Run, folder: Path | None, *, force: bool) -> None:
    if not folder:
        raise InputError("hf goes to a folder.", "Name it with --out.")
    save_huggingface(read_checkpoint(model_of(run).path), folder, force=force)


def export_sample(run: Run, path: Path) -> None:
    sample = sample_of(run)
    record = read_record(sample)  # and not copied, since that of 0.2.0 holds local paths
    if not record:
        raise InputError(f"{run.id} has lost its sample's sidecar file.", "Run it again.")
    write_with_record(path, sample.read_bytes(), record)
