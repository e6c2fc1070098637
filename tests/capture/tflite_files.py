"""Small TFLite files, written with LiteRT's own schema."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

SAME, VALID, RELU, RELU6 = 0, 1, 1, 3


def filled(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    assert fields.keys() <= vars(made).keys()
    vars(made).update(fields)
    return made


class Lite:
    """With a `step`, it is an int8 model, all of whose activations lie on that grid."""

    def __init__(self, *shape, step=None):
        self.rng, self.step = np.random.default_rng(0), step
        self.tensors, self.ops, self.codes, self.buffers = [], [], [], [filled("Buffer")]
        self.tensor([1, *shape])

    def tensor(self, shape, data=None, scales=None, axis=0):
        kind = ("int8" if self.step else "float32") if data is None else data.dtype.name
        tensor = filled("Tensor", shape=shape, type=getattr(schema.TensorType, kind.upper()))
        tensor.name = f"t{len(self.tensors)}"
        if data is not None:
            tensor.buffer = len(self.buffers)
            self.buffers.append(filled("Buffer", data=np.frombuffer(data.tobytes(), np.uint8)))
        if scales := scales or (data is None and self.step and [self.step]):
            zeros = [-20 * (data is None)] * len(scales)
            grid = {"scale": scales, "zeroPoint": zeros, "quantizedDimension": axis}
            tensor.quantization = filled("QuantizationParameters", **grid)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def ints(self, *values):
        return self.tensor(np.shape(values), np.int32(values))

    def weights(self, *shape, axis=0):
        """With their bias."""
        rows = shape[axis]
        weight = self.rng.standard_normal(shape) / np.sqrt(np.prod(shape) / rows)
        bias = self.rng.standard_normal(rows) / 4
        if not self.step:
            return self.tensor(shape, np.float32(weight)), self.tensor([rows], np.float32(bias))
        scales = np.abs(np.moveaxis(weight, axis, 0)).reshape(rows, -1).max(1) / 127
        whole = np.moveaxis(np.moveaxis(weight, axis, -1) / scales, -1, axis).astype(np.int8)
        of_bias = scales * self.step
        return (
            self.tensor(shape, whole, scales.tolist(), axis),
            self.tensor([rows], np.int32(bias / of_bias), of_bias.tolist()),
        )

    def op(self, name, inputs, kind=None, **options):
        """The runtime works out the shape of its result."""
        code = getattr(schema.BuiltinOperator, name)
        self.codes.append(
            filled("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127))
        )
        op = filled("Operator", opcodeIndex=len(self.ops), inputs=inputs, outputs=[self.tensor([])])
        if kind:
            op.builtinOptionsType = getattr(schema.BuiltinOptions, f"{kind}Options")
            op.builtinOptions = filled(f"{kind}Options", **options)
        self.ops.append(op)
        return op.outputs[0]

    def conv(self, x, *shape, stride=1, padding=SAME, then=RELU, depthwise=False):
        names = ("DEPTHWISE_CONV_2D", "DepthwiseConv2D") if depthwise else ("CONV_2D", "Conv2D")
        inputs = [x, *self.weights(*shape, axis=3 * depthwise)]
        options = {"strideH": stride, "strideW": stride, "fusedActivationFunction": then}
        return self.op(names[0], inputs, names[1], padding=padding, **options)

    def pool(self, kind, x, side, stride):
        window = {"filterHeight": side, "filterWidth": side, "strideH": stride, "strideW": stride}
        return self.op(f"{kind}_POOL_2D", [x], "Pool2D", padding=SAME, **window)

    def dense(self, x, *shape):
        return self.op("FULLY_CONNECTED", [x, *self.weights(*shape)], "FullyConnected")

    def save(self, path, *outputs):
        ends = {"inputs": [0], "outputs": outputs or [self.ops[-1].outputs[0]]}
        main = filled("SubGraph", tensors=self.tensors, operators=self.ops, **ends)
        parts = {"operatorCodes": self.codes, "subgraphs": [main], "buffers": self.buffers}
        builder = flatbuffers.Builder()
        builder.Finish(filled("Model", version=3, **parts).Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def in_litert(path, batch):
    """Real outputs for real inputs, an array for each output."""
    runtime, results = Interpreter(str(path)), []
    runtime.allocate_tensors()
    (port,) = runtime.get_input_details()
    step, zero = port["quantization"]
    for x in np.rint(batch / step + zero) if step else batch:
        runtime.set_tensor(port["index"], x[None].astype(port["dtype"]))
        runtime.invoke()
        ends = [
            (runtime.get_tensor(y["index"]), *y["quantization"])
            for y in runtime.get_output_details()
        ]
        results.append([(y[0].astype(np.float32) - z) * (s or 1) for y, s, z in ends])
    return [np.stack(each) for each in zip(*results, strict=True)]
