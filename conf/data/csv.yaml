# Your table: a CSV or TSV file, or a folder with train.csv, and perhaps test.csv and val.csv.
defaults: [/own_table@_global_, _self_, override /net@_global_.net: mlp]
_target_: bcdl.data.csv.load
path: null
target: null  # the column to predict, or a list of them
features: null  # the columns to predict from; null is all the others, except ids, clocks and free text
ignore: null  # columns to leave out
categorical: null  # columns that hold categories, though they look like numbers or free text
group: null  # a column, such as the patient, each of whose values stays in one split
split: null  # rows or blocks; null holds out blocks if the rows come in runs
window: null  # for a log with one reading a row: the rows in an example, a channel for each column
stride: null  # the rows from one window to the next; null is data.window
pause: null  # a longer jump of the clock, in its units or seconds, ends a recording; null is 5 usual steps
decimal: null  # point or comma; null reads it off the numbers
standardise: null  # inputs and regression outputs, inside the model; null is yes, unless init=FILE
val_size: null  # a share or a count; null is 0.2 up to 1,000 rows or with groups, falling to 0.1
test_size: null  # likewise; each is held out only if there is no such file
limit: null  # keep only this many examples of each split, for a quick trial
