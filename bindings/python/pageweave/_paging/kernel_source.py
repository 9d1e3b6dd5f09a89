"""Which pointers a Triton kernel only reads, as its source proves. Their names prove nothing."""

import ast
import functools


def _base_pointers(expression: ast.expr) -> list[ast.expr]:
    """The terms of a sum."""
    if isinstance(expression, ast.BinOp) and isinstance(expression.op, ast.Add | ast.Sub):
        return _base_pointers(expression.left) + _base_pointers(expression.right)
    return [expression]


def _harmless_names(node: ast.AST) -> list[ast.expr]:
    """A load's address, and a pointer that is advanced in place."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "tl.load" and node.args:
        return _base_pointers(node.args[0])
    return [node.target] if isinstance(node, ast.AugAssign) else []


@functools.lru_cache(maxsize=4096)
def only_read(source: str) -> frozenset[str]:
    """The parameters that appear nowhere but in the addresses of loads."""
    kernel = ast.parse(source).body[0]
    if not isinstance(kernel, ast.FunctionDef):
        return frozenset()
    nodes = list(ast.walk(kernel))
    harmless = {id(name) for node in nodes for name in _harmless_names(node)}
    others = {node.id for node in nodes if isinstance(node, ast.Name) and id(node) not in harmless}
    return frozenset(each.arg for each in kernel.args.args) - others
