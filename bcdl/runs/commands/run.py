"""`bcdl run`: train, evaluate and compress, as one job."""

from bcdl.runs.commands import teacher
from bcdl.runs.commands.build import trained_model
from bcdl.runs.commands.compress import compress
from bcdl.runs.commands.datasets import job_dataset, unfamiliar_examples
from bcdl.runs.commands.eval import evaluate_model
from bcdl.runs.commands.train import train
from bcdl.runs.store.job import Job


def main(job: Job) -> float | None:
    dataset = job_dataset(job)
    teacher.check(job.config, dataset)
    unfamiliar_examples(job.config, dataset)  # a mistake should not wait for the end of training
    train(job, dataset)
    # From the checkpoint, as `bcdl compress` would: both ways must give the same file.
    model = trained_model(job.folder, dataset)
    evaluate_model(job, model, dataset)
    return compress(job, model, dataset)
