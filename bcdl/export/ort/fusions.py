"""Rewrites of a template, in standard ops, into the forms that ONNX Runtime runs best."""

from typing import Any

from onnx import ModelProto, NodeProto, helper

from bcdl.export.ort.graphs import Builder, Links, needed, options

_HEADS_FIRST = [0, 2, 1, 3]


def fuse(model: ModelProto) -> None:
    graph, links = model.graph, Links(model)
    shapes = {
        value.name: [side.dim_param or side.dim_value for side in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    made = Builder("fused:")
    for node in graph.node:
        if node.op_type == "Attention":
            _split_heads_inside(node, links, shapes)
            _mask_each_query(node, made, shapes)
        # The runtime would move a Transpose through it, into a layout that it then cannot resize.
        elif node.op_type == "Resize" and options(node).get("mode") == b"cubic":
            flat, shape = (made.node(kind, node.input[0]) for kind in ("Flatten", "Shape"))
            node.input[0] = made.node("Reshape", flat, shape)
        # An Add would become SkipLayerNormalization, which on a CPU is several times slower.
        elif node.op_type == "Add" and links.all(node.output[0], "LayerNormalization"):
            node.op_type = "Sum"
        made.nodes.append(NodeProto.FromString(node.SerializeToString()))
    nodes, wanted = needed(made.nodes, (value.name for value in graph.output))
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.extend(made.initializers(made.constants))
    for number in reversed(range(len(graph.initializer))):
        if graph.initializer[number].name not in wanted:
            del graph.initializer[number]


def _split_heads_inside(node: NodeProto, links: Links, shapes: dict[str, list[Any]]) -> None:
    """Attention takes (batch, tokens, heads x width) too, which saves four transposes."""

    def regroups(turn: NodeProto | None, whole: str, split: str) -> bool:
        sides, parts = shapes.get(whole, []), shapes.get(split, [])
        fits = (len(sides), len(parts)) == (3, 4) and sides[:2] == parts[:2] and all(parts)
        turns = turn and turn.op_type == "Transpose" and options(turn).get("perm") == _HEADS_FIRST
        return bool(turns and fits and isinstance(parts[2], int))

    views = []
    for name in node.input[:3]:
        turn = links.maker.get(name)
        view = links.maker.get(turn.input[0]) if turn and turn.input else None
        if not (
            view and view.op_type == "Reshape" and regroups(turn, view.input[0], view.output[0])
        ):
            return
        views.append(view)
    turn = links.only(node.output[0], "Transpose")
    view = turn and links.only(turn.output[0], "Reshape")
    if view and regroups(turn, view.output[0], view.input[0]) and not any(node.input[4:]):
        node.input[:3] = [each.input[0] for each in views]
        node.output[0], view.output[0] = view.output[0], ""
        for key, each in zip(("q_num_heads", "kv_num_heads"), views, strict=False):
            node.attribute.append(helper.make_attribute(key, shapes[each.output[0]][2]))


def _mask_each_query(node: NodeProto, made: Builder, shapes: dict[str, list[Any]]) -> None:
    """The runtime does not broadcast a mask of padding over the queries."""
    if node.input[3:] and shapes.get(node.input[3], [])[-2:-1] in ([1], []) and node.input[3]:
        queries = made.node("Shape", node.input[0], start=-2, end=-1)
        shape = made.node("Concat", queries, made.integers([1]), axis=0)
        node.input[3] = made.node("Expand", node.input[3], shape)
