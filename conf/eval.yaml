# Measure the error, NLL and calibration of a run or a .bcdl file.
#
# A run, by default the newest finished one under ./outputs, brings its own data. So does a file
# in its job's folder; any other needs the data keys. samples=N averages N noisy passes. Writes
# eval.json in `out`.
#
# Examples:
#   bcdl eval
#   bcdl eval run=outputs/mine samples=20
#   bcdl eval file=outputs/mine/model.bcdl
#   bcdl eval file=model.bcdl data=npz data.path=shapes.npz
defaults: [job, _self_, override data: null]
