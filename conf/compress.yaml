# Prune, quantize, fine-tune and encode a trained run, or trained weights, into a .bcdl file.
#
# Takes `run`, by default the newest finished one under ./outputs, with that run's own net, data
# and seed; or else `init` with `net` and `data`; or net=hub with `data`. Writes model.bcdl, the
# files that it was chosen from, and compress.json in `out`. A threshold or step left at null is
# chosen on validation data. An npz with x_train alone calibrates, and fine-tunes only if a tune
# key is given. init=FILE.tflite and FILE.onnx need no `net`.
#
# Examples:
#   bcdl compress
#   bcdl compress run=outputs/mine tune.epochs=0
#   bcdl compress max_bytes=4000
#   bcdl compress max_error_increase=0.2
#   bcdl compress teacher.run=outputs/large tune.distill=0.5
#   bcdl compress net=custom net.source=my.py:Net init=w.pt data=npz data.path=d.npz weights_only=true
#   bcdl compress net=hub net.name=distilbert/distilgpt2 data=text data.path=book.txt
#   bcdl compress net=hub net.name=timm/resnet18.a1_in1k data=image_folder data.path=photos runtime=onnx
#   bcdl compress init=model.tflite data=npz data.path=d.npz
#   bcdl compress -m bits=2,4,8
defaults: [job, _self_]
