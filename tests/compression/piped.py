"""The pipeline, called as the commands call it, so that a test sees every stage's result."""

import torch

from bcdl.compression import pipeline
from bcdl.compression.evaluate.criterion import Criterion, Scoring
from bcdl.compression.job import Job
from bcdl.compression.settings import Settings
from bcdl.tasks.losses import Losses
from bcdl.tasks.outputs import outputs_of

KNOWS_LOSS = Scoring(knows_loss=True)


def job_of(model, example, data=None, scoring=None, **options):
    own = {
        key: options.pop(key) for key in ("checkpoint", "teacher", "signature") if key in options
    }
    return Job.of(model, example, Settings(**options), data, scoring or Scoring(), **own)


def run(*args, **options):
    return pipeline.run(job_of(*args, **options), say=lambda _: None)


def criterion_of(runner, batches, task=None):
    """Without labels."""
    with torch.no_grad():
        outputs = outputs_of(task, ([y.cpu().numpy() for y in runner(x)] for x in batches))
    device = next(runner.module.parameters()).device
    losses = [Losses(each.task, torch.tensor(each.noise).float().to(device)) for each in outputs]
    return Criterion(Scoring(), outputs, losses, labelled=False, loss_scale=1)
