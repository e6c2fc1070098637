# Strided convs along a signal, then an average over time. Takes a flat row, or (channels, length).
_target_: bcdl.nets.conv1d.conv1d
widths: [8, 16, 16]  # the channels of each conv; any number of them
kernel: 7
stride: 2
remove: mean_and_scale  # of each example, first; or mean; or null, where the level matters
init_std: null  # keeps torch's fan-in initialisation
