"""`bcdl run`: train, evaluate and compress, as one job."""

from bcdl.runs import teacher
from bcdl.runs.build import trained_model
from bcdl.runs.compress import compress
from bcdl.runs.datasets import job_dataset, unfamiliar_examples
from bcdl.runs.eval import evaluate_model
from bcdl.runs.job import Job
from bcdl.runs.train import train


def main(job: Job) -> float | None:
    dataset = job_dataset(job)
    teacher.check(job.config, dataset)
    unfamiliar_examples(job.config, dataset)  # a mistake should not wait for the end of training
    train(job, dataset)
    # From the checkpoint, as `bcdl compress` would: both ways must give the same file.
    model = trained_model(job.folder, dataset)
    evaluate_model(job, model, dataset)
    return compress(job, model, dataset)
