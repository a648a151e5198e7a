"""`te-norms train`: trains one model under several recipes, from the same weights and on the same batches."""

import argparse
import hashlib
import math
import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING, Any

import torch

from te_norms.cli import UsageError
from te_norms.cli.train import report
from te_norms.cli.train.arguments import add_arguments, check_arguments, chosen_runs, chosen_size
from te_norms.cli.train.batches import split
from te_norms.cli.train.corpus import read_corpus
from te_norms.cli.train.loop import Job, Result, train
from te_norms.cli.train.ranks import Ranks, exit_if_on_gloo, find_ranks, joined
from te_norms.cli.train.settings import Run

if TYPE_CHECKING:
    from te_norms.cli.train.checkpoints import Checkpoints

__all__ = ["add_arguments", "run"]


def _sha256(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()


def _read_text(arguments: argparse.Namespace, ranks: Ranks) -> tuple[bytes, dict[str, list[str]]]:
    """The text to train on, and the notes on its files."""
    corpus = read_corpus(arguments.data)
    for line in corpus.note_lines() if ranks.rank == 0 else ():
        print(f"te-norms train: {line}", file=sys.stderr)
    if arguments.resume:  # a run that release 0.1.0 began goes on with the bytes that it began with
        from te_norms.cli.train.checkpoints import saved_settings

        begun = [saved_settings(arguments.checkpoint / run.name).get("corpus_sha256") for run in chosen_runs(arguments)]
        if _sha256(as_saved := corpus.text_as_saved()) in begun:
            return as_saved, corpus.notes
    return corpus.text(), corpus.notes


def _checkpoints(
    arguments: argparse.Namespace, run: Run, settings: dict[str, Any], ranks: Ranks
) -> "Checkpoints | None":
    if arguments.checkpoint is None:
        return None
    from te_norms.cli.train.checkpoints import Checkpoints  # slow to import

    checkpoints = Checkpoints(arguments.checkpoint / run.name, {**settings, **run._asdict()}, ranks)
    checkpoints.check(arguments.resume)
    checkpoints.folder.mkdir(parents=True, exist_ok=True)
    return checkpoints


def _train_pickled(job: bytes, *arguments: Any) -> Result:
    """The pool would send the corpus through shared memory, of which a container has little."""
    return train(pickle.loads(job), *arguments)


def _train_all(job: Job, runs: dict[Run, "Checkpoints | None"], processes: int) -> list[Result]:
    if processes == 1:
        with joined(job.ranks):
            return [train(job, *entry) for entry in runs.items()]
    threads = max(torch.get_num_threads() // processes, 1)
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    pool = ProcessPoolExecutor(processes, context, torch.set_num_threads, (threads,))
    try:
        pickled = pickle.dumps(job)
        futures = [pool.submit(_train_pickled, pickled, *entry, i % processes) for i, entry in enumerate(runs.items())]
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def _report(arguments: argparse.Namespace, job: Job, inputs: dict[str, Any], results: list[Result]) -> None:
    size, device = job.size, job.ranks.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    steps = max(len(result.training_losses) for result in results)
    mixture = f" ({size.top_k} of {size.experts} experts for each token)" if size.experts else ""
    print(
        f"\n{results[0].parameters:,} parameters{mixture}, {steps:,} steps of {size.tokens_per_step:,} tokens "
        f"({steps * size.batch / len(job.training):.2f} passes over the corpus), "
        f"{name}{f', FSDP2 on {job.ranks.world_size} rank(s)' * job.ranks.distributed}"
    )
    print(report.table(report.summarise(results)))
    if device.type == "cpu":
        print("On the CPU, FP8 is emulated, and the memory is the peak of the whole process so far.")
    if arguments.jobs > 1:
        print("The runs shared the device, so their speeds cannot be compared.")
    if arguments.json:
        execution = {"ranks": job.ranks.world_size, "compile": job.compile, "jobs": arguments.jobs}
        setup = {"device": name, "torch": torch.__version__, **execution, **inputs}
        report.write_json(arguments.json, setup, results)
    if arguments.plot:
        report.write_plot(arguments.plot, results)


def _run(arguments: argparse.Namespace) -> int:
    ranks = find_ranks(arguments.device)
    size = chosen_size(arguments, ranks)
    check_arguments(arguments, size, ranks)
    text, notes = _read_text(arguments, ranks)
    last_step = arguments.stop_at or size.steps
    job = Job(size, *split(text, size), ranks, arguments.compile, last_step, arguments.save_every, arguments.quiet)
    settings = {**size.as_settings(), "corpus_bytes": len(text), "corpus_sha256": _sha256(text)}
    runs = {run: _checkpoints(arguments, run, settings, ranks) for run in chosen_runs(arguments)}

    results = _train_all(job, runs, min(arguments.jobs, len(runs)))
    diverged = [Run(result.recipe, result.seed).name for result in results if not math.isfinite(result.held_out_loss)]
    if ranks.rank == 0:
        _report(arguments, job, {"settings": settings, "corpus_notes": notes}, results)
        if diverged:
            print(f"te-norms train: the loss is not finite in {', '.join(diverged)}", file=sys.stderr)
    status = 1 if diverged else 0
    exit_if_on_gloo(ranks, status)
    return status


def run(arguments: argparse.Namespace) -> int:
    try:
        return _run(arguments)
    except torch.OutOfMemoryError as error:
        raise UsageError(f"out of memory: choose a smaller --preset, --batch or --jobs ({error})") from error
    except OSError as error:
        if error.filename is None:
            raise
        raise UsageError(f"cannot use {error.filename}: {error.strerror}") from error
