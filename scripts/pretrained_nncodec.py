"""The worker of pretrained.py that runs NNCodec, in an interpreter that has it."""

import numpy as np
from nncodec import nnc
from pretrained import job, measured

# Dependent quantisation, tuned contexts and skipped zero rows. Vectors get a step of 2^-10, where
# NNCodec's default of about 2^-19 would spend bytes on nothing.
DEFAULTS = {"use_dq": True, "param_opt": True, "row_skipping": True, "nonweight_qp": -40}


def main() -> None:
    with job() as (stage, folder, record):
        file = folder / "model.nnc"
        if stage == "write":
            tensors = dict(np.load(folder / "float.npz"))
            options = DEFAULTS | record["options"]
            # Left alone, it would round the gains of norms as coarsely as weights.
            qps = {name: options["nonweight_qp"] for name, t in tensors.items() if t.ndim == 1}
            if (qp := options.pop("embedding_qp", None)) is not None:
                qps |= dict.fromkeys(record["embeddings"], qp)
            with measured(record, stage):
                nnc.compress(tensors, str(file), qp_per_tensor=qps, **options)
            record["bytes"] = file.stat().st_size
        else:
            with measured(record, stage):
                tensors = nnc.decompress(str(file))
            np.savez(folder / "decoded.npz", **tensors)


if __name__ == "__main__":
    main()
