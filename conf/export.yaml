# Turn a .bcdl file into ONNX, C99, a torch program or safetensors.
#
# format=onnx writes model.onnx, format=c writes model.c and model.h, and format=torch writes
# model.pt2, in `out`: by default a new folder under ./outputs. `prefix` starts the names in C, and
# `name` names its files. A weights-only file takes format=safetensors.
#
# integer=true makes C with no floats. With the data keys it also reports the error of that C.
# A file that holds no activation ranges has them measured on that data, or else on its job's.
#
# Examples:
#   bcdl export file=model.bcdl format=onnx out=deploy
#   bcdl export file=model.bcdl format=c prefix=digits out=firmware
#   bcdl export file=model.bcdl format=c integer=true data=npz data.path=shapes.npz
defaults:
  - schema
  - _self_
  - net: null  # unused, but some data sets choose one
  - data: null
