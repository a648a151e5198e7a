"""One training run."""

import gc
import sys
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import te_norms as te
from te_norms.cli.train.batches import batch_order
from te_norms.cli.train.meters import StepTimer, peak_memory
from te_norms.cli.train.model import LanguageModel
from te_norms.cli.train.ranks import Ranks
from te_norms.cli.train.settings import BASELINE, Run, Size

if TYPE_CHECKING:
    from te_norms.cli.train.checkpoints import Checkpoints

STEPS_PER_REPORT = 50  # reading the loss waits for the device


class Job(NamedTuple):
    """What all the runs of one command share."""

    size: Size
    training: Tensor
    held_out: Tensor
    ranks: Ranks
    compile: bool
    last_step: int
    save_every: int | None
    quiet: bool


class Result(NamedTuple):
    recipe: str
    seed: int
    parameters: int
    held_out_loss: float
    tokens_per_second: float | None
    peak_memory_bytes: int | None
    training_losses: list[float]


def build_model(job: Job, run: Run) -> LanguageModel:
    torch.manual_seed(run.seed)
    model = LanguageModel(job.size, job.ranks.device)
    te.set_recipe(model, None if run.recipe == BASELINE else run.recipe)
    if job.compile:
        torch.compiler.reset()  # the graphs of earlier runs would count towards the recompile limit
        for block in model.blocks:
            # Layer by layer, so that they share a graph; and `forward` alone, so that FSDP's hooks stay outside it.
            block.forward = torch.compile(block.forward, fullgraph=True)
    if job.ranks.distributed:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(job.ranks.device.type, (job.ranks.world_size,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    return model


def take_step(model: LanguageModel, optimizer: torch.optim.Optimizer, batch: Tensor, lr: float) -> Tensor:
    group = optimizer.param_groups[0]
    group["lr"] = lr
    loss, objective = model(batch)
    objective.backward()
    torch.nn.utils.clip_grad_norm_(group["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def held_out_loss(model: LanguageModel, job: Job) -> float:
    te.update_scales(model)  # as a save does, so that saving changes no result
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # too few batches to repay more graphs
        losses = torch.stack([model(batch)[0] for batch in job.ranks.share(job.held_out)])
    return job.ranks.mean(losses.mean()).item()


def train(job: Job, run: Run, checkpoints: "Checkpoints | None", line: int = 0) -> Result:
    """`line` is where the progress bar goes, among those of parallel runs."""
    size, ranks, device = job.size, job.ranks, job.ranks.device
    gc.collect()  # the model of the run before
    model = build_model(job, run)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    optimizer = torch.optim.AdamW(model.parameters(), size.lr, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    losses = checkpoints.load(model, optimizer) if checkpoints else torch.zeros(0, device=device)
    done = len(losses)
    sequences, order = job.training.to(device), batch_order(len(job.training), size.batch, run.seed, ranks, done)

    steps = range(done, max(done, job.last_step))
    timer = StepTimer(steps, device)
    bar = tqdm(
        steps, run.name, size.steps, initial=done, unit="step", position=line, disable=job.quiet or ranks.rank > 0,
        mininterval=0.2 if sys.stderr.isatty() else 10,
    )  # fmt: skip
    for step in bar:
        timer.begin(step)
        if step == len(losses):  # room grows with the steps taken, since those planned may be far more
            losses = F.pad(losses, (0, step + 1))
        losses[step] = take_step(model, optimizer, sequences[next(order)], size.learning_rate(step))
        done = step + 1
        if done % STEPS_PER_REPORT == 0 and not bar.disable:
            bar.set_postfix(loss=f"{losses[done - STEPS_PER_REPORT : done].mean():.3f}", refresh=False)
        if checkpoints and (done == steps.stop or (job.save_every and done % job.save_every == 0)):
            with timer.paused():
                checkpoints.save(model, optimizer, losses[:done])

    rate, memory = timer.rate(size.tokens_per_step), peak_memory(device)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return Result(*run, parameters, held_out_loss(model, job), rate, memory, ranks.mean(losses[:done]).tolist())
