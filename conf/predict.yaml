# Run a .bcdl file on an image, a WAV, a folder of those, a CSV or an .npy array.
#
# Prints a line for each example: its name, then its class and probability, its labels or its
# values, with tabs between. For a file that states no task, `task` says which.
#
# Examples:
#   bcdl predict file=model.bcdl input=digit.png
#   bcdl predict file=model.bcdl input=photos
#   bcdl predict file=model.bcdl input=rows.csv
#   bcdl predict file=model.bcdl input=batch.npy
defaults: [schema, _self_]
