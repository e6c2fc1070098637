"""How far a file may be from its model. docs/tasks.md has this as a table."""

from bcdl.compression.evaluate.criterion import Criterion
from bcdl.tasks.check import Tolerance
from bcdl.tasks.comparison import Comparison

_SHARE = 0.2  # of the model's own error, loss or metric
_POINTS = 0.5, 1  # bound that share of the error
_LEAST_LOSS = 0.01  # nats
_DIVERGENCE = 0.025  # nats
# An embedding or a row of logits is used as a whole, so the errors of its entries partly cancel.
_WIDE, _WIDE_DIVERGENCE = 128, 0.125  # entries, and nats for each
# So many labels vouch for a divergence as large as the rise that the loss is allowed.
_VOUCHING, _LEAST_VOUCHED = 150, 0.25
# Embeddings, in percent: 1 less the mean cosine, and the nearest neighbours that are lost.
_EMBEDDINGS = {"error": 1, "neighbours": 12}

DRIFT = Tolerance({"drift": 2}, {})  # percent; all that can be asked without labels


def tolerance_for(
    criterion: Criterion,
    baseline: Comparison,
    loss: float,
    metric: float,
    examples: int,
    max_error_increase: float | None,
) -> tuple[str, Tolerance]:
    """The measure that leads, and the tolerance. The figures are the model's own."""
    scoring, weighted = criterion.scoring, criterion.losses[0].weights is not None
    own, allowed = callable(scoring.metric), max_error_increase
    measure = "balanced_error" if weighted else "error"
    measure = scoring.metric if isinstance(scoring.metric, str) else measure

    def with_parts(measure: str, most: float, points: float = 1) -> dict[str, float]:
        """No class or output pays for the rest."""
        return {measure: most} | dict.fromkeys(("class", "output"), 2 * max(points, 1))

    if allowed is not None and own:
        return "metric", Tolerance({"metric": allowed}, {})
    if allowed is not None:
        return measure, Tolerance(with_parts(measure, allowed, allowed), {})

    if own and metric:
        measure, judged = "metric", with_parts("metric", _SHARE * abs(metric))
    elif criterion.labelled:
        error = (baseline.errors if measure == "error" else baseline.balanced_errors)[0]
        judged = with_parts(measure, min(max(_SHARE * error, _POINTS[0]), _POINTS[1]))
    else:
        measure, judged = "drift", with_parts("drift", DRIFT.judged["drift"], 2)
        judged |= _EMBEDDINGS if criterion.outputs[0].embeds else {}

    if scoring.knows_loss:
        nats = max(_SHARE * abs(loss), _LEAST_LOSS)
        vouched = max(examples / _VOUCHING, _LEAST_VOUCHED)
        return measure, Tolerance(judged, {"loss": nats, "divergence": nats * vouched})
    wide = len(criterion.outputs[0].noise) >= _WIDE
    steering = {"divergence": _WIDE_DIVERGENCE if wide else _DIVERGENCE, **DRIFT.judged}
    return measure, Tolerance(judged, steering)
