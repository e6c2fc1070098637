# A small CNN for images: unpadded convs with BatchNorm and max pooling, then one dense layer.
_target_: bcdl.nets.convnet.convnet
widths: [12, 24, 48]  # the channels of each conv; any number of them
pools: [2, 1, 2]  # the side of the max pool after each; 1 for none
kernel: 3
reduce: 1  # first averages blocks of this many pixels a side
init_std: null  # keeps torch's fan-in initialisation
