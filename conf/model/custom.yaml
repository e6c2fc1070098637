# Your own method: a subclass of bcdl.NoisyLayer. Its arguments become model.* keys.
_target_: bcdl.methods.base.NoisyLayer
source: null # file.py:Class
first_layer: null # options that differ on the layer that reads the pixels
per_layer: null # options by layer name or pattern
layers: null # names or patterns of the layers to convert; null is all
