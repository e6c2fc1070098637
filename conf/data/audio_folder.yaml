# Your sound clips: a folder for each class, directly under path or inside train/, val/ and test/.
defaults: [/own_audio@_global_, _self_]
_target_: bcdl.data.audio_folder.load
path: null
seconds: null  # clips are cut or padded to this; null holds 95% of them whole, and is at least 1
rate: null  # samples a second; null is the commonest in the training clips, at most 16000
bands: 16  # of the log-mel front end
frame: null  # its samples in one frame, a power of two; null is the nearest to 32 ms
hop: null  # samples from one frame to the next; null is three quarters of a frame
group: null  # a regular expression on file names: each match stays in one split
val_size: 0.1  # held out if there is no validation split: a share, or a count
test_size: 0.1  # likewise, if there is no test split
limit: null  # keep only this many examples of each split, for a quick trial
