# Strided convs along a signal, then an average over time. Takes a flat row, or (channels, length).
_target_: bcdl.nets.conv1d.conv1d
widths: [8, 16, 16]  # the channels of each conv; any number of them
kernel: 7
stride: 2
# Taken out of each example first: mean_and_scale; mean; or null, where the level matters.
remove: auto  # null for sound, and else mean_and_scale
init_std: null  # keeps torch's fan-in initialisation
