# Shifts each image by whole pixels, and mirrors half of them: the usual choice for photos.
_target_: bcdl.data.augment.CropFlip
padding: 4  # the largest shift, in pixels
flip: true
