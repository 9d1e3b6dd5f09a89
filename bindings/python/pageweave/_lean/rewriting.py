"""Rewriting a Python function so that it asks a guard before each thing that could run other code.

The rewritten function can by itself only branch, loop and set its own local variables. Calls,
attributes, operators and iteration all go through the guard, and any syntax that is not listed here
becomes a call of its `refuse`. reader.py has the guard.
"""

import __future__

import ast
import copy
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

_GUARD = "_lean_guard"
_REWRITTEN = "<rewritten by pageweave.lean>"
_HARMLESS = (
    ast.arg,
    ast.arguments,
    ast.boolop,
    ast.Break,
    ast.Constant,
    ast.Continue,
    ast.Expr,
    ast.expr_context,
    ast.JoinedStr,
    ast.Name,
    ast.NamedExpr,
    ast.Pass,
    ast.Return,
    ast.Slice,
    ast.Tuple,
    ast.unaryop,
)
# These change what the rest of a function means, even where they are never reached.
_PERVASIVE = (ast.Await, ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom)


class _UnknownSyntaxError(Exception):
    pass


def _ask(question: str, *arguments: Any) -> ast.Call:
    nodes = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.Call(ast.Attribute(ast.Name(_GUARD, ast.Load()), question, ast.Load()), nodes, [])


def _pattern(target: ast.AST) -> Any:
    """How an assignment takes its value apart: None for a name, else a tuple of patterns."""
    if isinstance(target, ast.Name):
        return None
    if not isinstance(target, ast.Tuple | ast.List):
        raise _UnknownSyntaxError
    parts = tuple(
        _pattern(each.value if type(each) is ast.Starred else each) for each in target.elts
    )
    if any(parts) and ast.Starred in map(type, target.elts):
        raise _UnknownSyntaxError
    return parts


class _Rewriter(ast.NodeTransformer):
    def __init__(self, first_parameter: str | None) -> None:
        self._first_parameter = first_parameter

    def visit(self, node: Any) -> Any:
        try:
            if isinstance(node, _HARMLESS):
                return self.generic_visit(node)
            if f"visit_{type(node).__name__}" not in vars(_Rewriter):
                raise _UnknownSyntaxError
            return super().visit(node)
        except _UnknownSyntaxError:
            if not isinstance(node, ast.stmt | ast.expr):
                raise
            refusal = _ask("refuse", type(node).__name__)
            return ast.Expr(refusal) if isinstance(node, ast.stmt) else refusal

    def _guarding(self, node: Any, field: str, question: str, *more: Any) -> Any:
        self.generic_visit(node)
        setattr(node, field, _ask(question, getattr(node, field), *more))
        return node

    def visit_FunctionDef(self, node: Any) -> Any:
        if getattr(node, "decorator_list", None):
            raise _UnknownSyntaxError
        node.returns = None
        for each in ast.walk(node.args):
            if isinstance(each, ast.arg):
                each.annotation = None
        self.generic_visit(node)
        if node.args.kwarg and isinstance(node, ast.FunctionDef):
            node.body.insert(0, ast.Expr(_ask("own", ast.Name(node.args.kwarg.arg, ast.Load()))))
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        if getattr(node.func, "id", None) == "super" and not node.args and self._first_parameter:
            node.args = [
                ast.Name(each, ast.Load()) for each in ("__class__", self._first_parameter)
            ]
        self.generic_visit(node)
        guarded = _ask("call", node.func, *node.args)
        guarded.keywords = node.keywords
        return guarded

    def visit_keyword(self, node: ast.keyword) -> Any:
        return self.generic_visit(node) if node.arg else self._guarding(node, "value", "mapping")

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        # Python would put the name of the class into a private name.
        if node.attr.startswith("__") and not node.attr.endswith("__"):
            raise _UnknownSyntaxError
        return _ask("attribute", self.visit(node.value), node.attr)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        return _ask("item", self.visit(node.value), self.visit(node.slice))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return _ask(
            "operate", type(node.op).__name__, self.visit(node.left), self.visit(node.right)
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self._guarding(node, "operand", "testable")
        return _ask("operate", type(node.op).__name__, self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> Any:
        left, *others = map(self.visit, [node.left, *node.comparators])
        if len(others) == 1:
            return _ask("operate", type(node.ops[0]).__name__, left, *others)
        return ast.Compare(_ask("inert", left), node.ops, [_ask("inert", each) for each in others])

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        *tested, last = map(self.visit, node.values)
        return ast.BoolOp(node.op, [*(_ask("testable", each) for each in tested), last])

    def visit_If(self, node: Any) -> Any:
        return self._guarding(node, "test", "testable")

    def visit_For(self, node: Any) -> Any:
        pattern, target = _pattern(node.target), node.target
        node.target = None
        self._guarding(node, "iter", "iterate", pattern).target = target
        if isinstance(node, ast.comprehension):
            node.ifs = [_ask("testable", each) for each in node.ifs]
        return node

    def visit_Starred(self, node: ast.Starred) -> Any:
        return self._guarding(node, "value", "iterate")

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Any:
        return self._guarding(node, "value", "inert")

    def visit_List(self, node: Any) -> Any:
        self.generic_visit(node)
        if isinstance(node, ast.Dict):
            for index, key in enumerate(node.keys):
                if key:
                    node.keys[index] = _ask("inert", key)
                else:
                    node.values[index] = _ask("mapping", node.values[index])
        elif isinstance(node, ast.DictComp):
            node.key = _ask("inert", node.key)
        elif isinstance(node, ast.Set):
            node.elts = [_ask("inert", each) for each in node.elts]
        return _ask("own", node)

    def visit_Assign(self, node: Any) -> Any:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if node.value is None:
            return ast.Pass()
        value, first = self.visit(node.value), targets[0]
        if len(targets) == 1 and isinstance(first, ast.Subscript):
            return ast.Expr(
                _ask("set_item", value, self.visit(first.value), self.visit(first.slice))
            )
        patterns = list(map(_pattern, targets))
        if len(targets) > 1 and set(patterns) != {None}:
            raise _UnknownSyntaxError
        return ast.Assign(targets, _ask("unpack", value, patterns[0]))

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        if not isinstance(node.target, ast.Name):
            raise _UnknownSyntaxError
        operands = ast.Name(node.target.id, ast.Load()), self.visit(node.value)
        return ast.Assign([node.target], _ask("update", type(node.op).__name__, *operands))

    def visit_Delete(self, node: ast.Delete) -> Any:
        if not all(isinstance(each, ast.Name) for each in node.targets):
            raise _UnknownSyntaxError
        return node

    def visit_Try(self, node: ast.Try) -> Any:
        # It would run after a refusal too.
        if node.finalbody:
            raise _UnknownSyntaxError
        return self.generic_visit(node)

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> Any:
        self.generic_visit(node)
        node.body.insert(0, ast.Expr(_ask("caught")))
        return node

    def visit_Raise(self, node: ast.Raise) -> Any:
        """Only the error that `hasattr` relies on."""
        kind = getattr(node.exc, "func", node.exc)
        if kind and getattr(kind, "id", None) != "AttributeError":
            raise _UnknownSyntaxError
        return ast.Raise(kind, None)

    # Other syntax that the same rules cover.
    visit_Lambda = visit_FunctionDef  # noqa: N815
    visit_Assert = visit_IfExp = visit_While = visit_If  # noqa: N815
    visit_comprehension = visit_For
    visit_Dict = visit_Set = visit_List  # noqa: N815
    visit_DictComp = visit_GeneratorExp = visit_ListComp = visit_List  # noqa: N815
    visit_AnnAssign = visit_Assign  # noqa: N815


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _codes_in(each)


def _compile(statements: list[Any], flags: int = 0) -> CodeType:
    module = ast.fix_missing_locations(ast.Module(statements, []))
    code: CodeType = compile(module, _REWRITTEN, "exec", flags, dont_inherit=True)
    return code


@functools.lru_cache(maxsize=4)
def _parse(source: str) -> tuple[ast.Module, set[CodeType]]:
    tree = ast.parse(source)
    return tree, set(_codes_in(_compile(tree.body, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)))


def _definition(code: CodeType) -> Any:
    """None unless the source compiles to this very code: a file may be edited while it runs."""
    tree, codes = _parse("".join(linecache.getlines(code.co_filename)))
    found = [
        (statement, node)
        for statement in tree.body
        if code.co_firstlineno <= (statement.end_lineno or 0)
        and _first_line(statement) <= code.co_firstlineno
        for node in ast.walk(statement)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and (getattr(node, "name", "<lambda>"), _first_line(node))
        == (code.co_name, code.co_firstlineno)
    ]
    if len(found) != 1:
        return None
    [(statement, node)] = found
    # A notebook compiles each statement of a cell by itself, which can give other instructions.
    futures = code.co_flags & __future__.annotations.compiler_flag
    is_current = code in codes or code in _codes_in(_compile([statement], futures))
    return copy.deepcopy(node) if is_current else None


def _first_line(node: Any) -> int:
    return int(min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))))


@functools.cache
def _rewritten(code: CodeType) -> CodeType | None:
    with warnings.catch_warnings():
        # The user has seen the compiler's warnings about this file already.
        warnings.simplefilter("ignore")
        try:
            node = _definition(code)
        except SyntaxError:
            return None
    if not node or any(isinstance(each, _PERVASIVE) for each in ast.walk(node)):
        return None
    # The function that exists has had its decorators and its defaults evaluated.
    node.decorator_list, node.args.defaults = [], []
    node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
    node = _Rewriter(code.co_varnames[0] if code.co_argcount else None).visit(node)
    # An outer function makes its free variables, and the guard, free variables again.
    outer: Any = ast.parse(f"def outer({', '.join([_GUARD, *code.co_freevars])}): pass").body[0]
    node.name = "_lean_rewritten"
    outer.body = [node if isinstance(node, ast.stmt) else ast.Expr(node)]
    _, inner, *_ = _codes_in(_compile([outer]))
    return inner


def guarded(function: FunctionType, guard: object) -> FunctionType | None:
    """None if its source is not to be had, or it is a generator or sets outer variables."""
    if function.__code__.co_filename == _REWRITTEN:
        return function
    code = _rewritten(function.__code__)
    if not code:
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells[_GUARD] = CellType(guard)
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result
