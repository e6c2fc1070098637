"""`runtime=onnx`: a file as an ONNX model that computes in integers. Only `traced` needs torch."""

from importlib.util import find_spec

from bcdl.errors import require


def require_onnx(who: str, *more: str) -> None:
    """`more` are the packages that it needs besides those that run a model."""
    names = "onnx", "onnxruntime", *more
    require(
        all(map(find_spec, names)),
        f"{who} needs the onnx package and {' and '.join(names[1:])}. "
        "Run: pip install 'bcdl[onnx]'",
    )
