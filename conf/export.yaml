# Turn a .bcdl file into ONNX, C99, a torch program, safetensors, a model's folder or GGUF.
#
# format=onnx writes model.onnx, format=c writes model.c and model.h, and format=torch writes
# model.pt2, in `out`: by default a new folder under ./outputs. `prefix` starts the names in C, and
# `name` names its files. A weights-only file takes format=safetensors, and one from net=hub also
# format=transformers. A file made with runtime=onnx gives ONNX that computes in integers.
# One made with runtime=gguf takes format=gguf, which writes model.gguf for llama.cpp.
#
# integer=true makes C with no floats. It is measured on the data that you name, or else on that of
# the job whose folder holds the file. optimize=size or optimize=speed overrides the file's choice.
#
# Each export is compared with its file. One that misses is an error, as is a file that is much
# worse than its model, unless allow_worse=true.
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
