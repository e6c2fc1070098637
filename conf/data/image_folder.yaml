# Your images: a folder for each class, directly under path or inside train/, val/ and test/.
defaults: [/own_data@_global_, _self_]
_target_: bcdl.data.image_folder.load
path: null
size: null  # a side, or [height,width]; null is the median size, at most 64 pixels a side
channels: null  # 1 or 3; null is 1 if every training image is grey
group: null  # a regular expression on file names: each match stays in one split
val_size: 0.1  # held out if there is no validation split: a share, or a count
test_size: 0.1  # likewise, if there is no test split
limit: null  # keep only this many examples of each split, for a quick trial
