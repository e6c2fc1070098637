# What every data set of your own brings with it: training that suits its size and kind.
train: {epochs: auto, batch_size: auto, lr: auto, variance_lr: auto, kl_weight: auto}
