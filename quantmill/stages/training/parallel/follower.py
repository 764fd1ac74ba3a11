"""A rank above 0. It gets the plan and each step's samples from rank 0, so it needs no file, cache or server."""

import json
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from quantmill.errors import InputError, LostRankError, first_line, is_out_of_memory
from quantmill.executor import TorchExecutor
from quantmill.graph import PreparedModel
from quantmill.quantization import Plan
from quantmill.settings import TrainSettings
from quantmill.stages.rng import seed_rng
from quantmill.stages.training.methods import delegates_for
from quantmill.stages.training.model_loss import feed_of, model_loss
from quantmill.stages.training.parallel.group import Group, post
from quantmill.stages.training.parallel.replica import summed_gradients, unpacked
from quantmill.stages.training.step import gradient_step, lowering_obstacle
from quantmill.stages.training.unit import installing


def follow(store: dist.Store, rank: int, size: int, device: torch.device) -> None:
    """Take part in one training. An error goes to rank 0, which reports it."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store.add("ready", 1)
    group = Group(store, rank, size, device)
    try:
        with tempfile.TemporaryDirectory(prefix="quantmill-") as folder:
            _compute(group, Path(folder), device)
    except LostRankError:
        pass
    except Exception as error:
        kind = "input" if isinstance(error, InputError) else "memory" if is_out_of_memory(error) else "other"
        post(
            store,
            "error",
            [kind, rank, str(error) if kind == "input" else f"{type(error).__name__}: {first_line(error)}"],
        )
    finally:
        group.close()


def _compute(group: Group, folder: Path, device: torch.device) -> None:
    job = json.loads(group.receive())
    for name in job["files"]:
        (folder / Path(name).name).write_bytes(group.receive())
    plan, settings = Plan.load(folder, PreparedModel.load(folder)), TrainSettings(**job["settings"])
    executor, seed, steps = TorchExecutor(plan, device), job["seed"], job["settings"]["steps"]
    delegates = delegates_for(plan, plan.groups(), plan.ports(), settings)
    loss = model_loss(executor, settings, seed, job["augments"], group.shard)
    with installing(executor, delegates, settings, group.size) as optimizer:
        obstacle = lowering_obstacle(plan, settings.has_own_delegate() or not loss.is_pure)
        differentiate = gradient_step(loss, optimizer, obstacle)
        while content := group.receive():
            batch, step = unpacked(content)
            seed_rng(device, (seed * steps + step) * group.size + group.rank)
            targets = loss.targets(feed_of(batch).on(device), step)
            summed_gradients(group, optimizer, differentiate, targets, step / steps, lr_factor=0.0)


def main() -> None:
    file, rank, size, device = sys.argv[1:]
    follow(dist.FileStore(file, -1), int(rank), int(size), torch.device(device))
