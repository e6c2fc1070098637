# Turns, scales, shears and shifts each image, by up to this much either way.
_target_: bcdl.data.augment.Affine
degrees: 10.0
scale: 0.1  # a share of the size
shear: 0.1  # pixels sideways for each pixel down
shift: 0.07  # a share of each side
