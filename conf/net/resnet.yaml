# A small residual net: a stage of one block for each width.
_target_: bcdl.nets.resnet.ResNet
widths: [16, 32, 64]
init_std: null  # a deep net needs its own fan-in initialisation
