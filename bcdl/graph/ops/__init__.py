"""The ops of a program, by family. `Op` says what each defines."""

from bcdl.graph.ops.audio import LogMel
from bcdl.graph.ops.base import Mask, Op, Pair, Shape, canonical
from bcdl.graph.ops.channels import Concat, Join, Spread, Take
from bcdl.graph.ops.elementwise import (
    Activation,
    ActivationKind,
    Add,
    Affine,
    Arithmetic,
    Divide,
    Multiply,
    Subtract,
)
from bcdl.graph.ops.layers import Conv, Dense, Layer, Origin
from bcdl.graph.ops.norms import GroupNorm, LayerNorm, Softmax
from bcdl.graph.ops.pools import AdaptivePool, Pool, Pooling, PoolKind
from bcdl.graph.ops.resampling import Crop, Pad, PadMode, Resampling, Resize, ResizeMode
from bcdl.graph.ops.views import Input, Output, Permute, Port, Reshape
