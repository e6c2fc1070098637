# Changes each clip's timing, speed and loudness, by up to this much either way, and adds noise.
_target_: bcdl.data.augment.Audio
shift: 0.05  # a share of the clip
speed: 0.1  # a share; the pitch changes with it
decibels: 10.0
noise: 0.05  # white, on half of the clips, at up to this share of the clip's own level
