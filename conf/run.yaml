# Train, evaluate and compress, as one job.
#
# Takes the keys of all three commands, and writes all their files in `out`, by default a new
# folder under ./outputs. The defaults are model=bayes_compression net=lenet300 data=mnist.
#
# Examples:
#   bcdl run
#   bcdl run net=lenet5 max_bytes=3000
#   bcdl run data=csv data.path=table.csv data.target=price
#   bcdl run model=sparse_vd train.epochs=20 samples=10
#   bcdl run -m model=bayes_compression,sparse_vd seed=0,1,2 hydra/launcher=joblib
#   bcdl run resume=outputs/stopped
defaults: [job, _self_]
