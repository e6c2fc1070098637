# Turn a .bcdl file into ONNX, C99, a torch program or safetensors.
#
# format=onnx writes model.onnx, format=c writes model.c and model.h, and format=torch writes
# model.pt2, in `out`: by default a new folder under ./outputs. `prefix` starts the names in C.
# A weights-only file takes format=safetensors, which writes model.safetensors.
#
# Examples:
#   bcdl export file=model.bcdl format=onnx out=deploy
#   bcdl export file=model.bcdl format=c prefix=digits out=firmware
defaults: [schema, _self_]
