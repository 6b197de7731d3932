"""Which operators can become C."""

from tosa_ref import DType, Node, Op
from tosa_ref.ir.operators import CONTROL_FLOW, VARIABLE_OPS
from tosa_ref.ir.text import subgraphs
from tosa_ref.spec.support import SUPPORT, signature
from tosakit.codegen.syntax import C_TYPES


def objection(node: Node) -> str | None:
    """Why there is no C for this node, or for a node inside it, if there is none."""
    types = [x.dtype for x in (node, *node.inputs)] + [x.dtype for x in node.results or ()]
    types += [value for value in node.attrs.values() if isinstance(value, DType)]
    if lacking := [dtype for dtype in types if dtype not in C_TYPES]:
        return f"generated C has no {lacking[0]}, which {node.op} uses"
    if shapes := [name for name in node.dynamic if node.attrs[name].dtype is DType.SHAPE]:
        return f"generated C needs the {shapes[0]} of {node.op} to be constant"
    if node.op in (Op.INPUT, Op.RESULT, *VARIABLE_OPS, *CONTROL_FLOW):
        inner = (x for graph in subgraphs(node) for x in graph.nodes)
        return next(filter(None, map(objection, inner)), None)
    rows = SUPPORT["1.0"].get(node.op)
    if rows is None or node.op == Op.CUSTOM:
        return f"generated C has no {node.op}"
    if signature(node) not in rows:
        return f"generated C has no {node.op} of {', '.join(map(str, signature(node)))}"
    return None
