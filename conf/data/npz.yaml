# Your arrays: x_train and y_train, and if you have them x_test, y_test, x_val and y_val.
# `compress init=FILE` also takes inputs without labels.
defaults: [/own_data@_global_, _self_]
_target_: bcdl.data.npz.load
path: null
layout: null  # grey, channels_first or channels_last; null reads it off the shape
pixels: null  # whether to scale 0..255 to -1..1; null does so for images of bytes
outputs: null  # of the net, where there are no labels to show how many
group: null  # NAME, for arrays NAME_train, NAME_test: each of their values stays in one split
split: null  # rows or blocks; null holds out blocks if the rows come in runs
standardise: null  # inside the model; null is regression outputs and a built-in net's flat features, unless init=FILE
val_size: 0.1  # held out if there is no validation split: a share, or a count
test_size: 0.1  # likewise, if there is no test split
limit: null  # keep only this many examples of each split, for a quick trial
