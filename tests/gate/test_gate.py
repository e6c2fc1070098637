"""The quality gate: a change that makes files larger, or worse at the same size, fails here.

Another CPU rounds differently, which moves a loss as another seed does: by up to 4%. After a real
gain, record what `python tests/gate/gate_jobs.py` prints.
"""

import pytest
from gate_jobs import JOBS, result

RECORDED = {  # bytes, and the loss on 8,000 images that the job has not seen
    "bayesian": (1673, 0.1129),
    "tuned": (795, 0.1613),  # the mean of ten runs
    "cnn": (1881, 0.0485),
    "transformer": (7916, 0.1657),
    "firmware": (2094, 0.0438),
}


@pytest.mark.filterwarnings("ignore:The .* file is kept")
@pytest.mark.parametrize("name", JOBS)
def test_bytes_and_loss_are_as_recorded(name):
    (nbytes, loss), (recorded_bytes, recorded_loss) = result(name), RECORDED[name]
    assert nbytes == pytest.approx(recorded_bytes, rel=0.04)
    assert loss == pytest.approx(recorded_loss, rel=0.06)
