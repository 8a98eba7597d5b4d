"""Finds the wording of each remedy in the source, without running it.

A remedy is whatever is passed as a parameter or field that is called `remedy`, is assigned to a
variable of that name, or is returned by a function that has "remedy" in its name. Its wording is
each literal text that goes into it, also by way of a local variable or a constant of the module.
"""

import ast
from typing import NamedTuple

from tests.support import TOP, flat

_PACKAGE = TOP / "deviceplugin"
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


class Wording(NamedTuple):
    source: str
    """The function that has the text, as in `core.reasons.on_hold` or `store.directory.Store.f`."""
    text: str


def in_source():
    """Every `Wording` of the product."""
    modules = {
        ".".join(file.relative_to(_PACKAGE).with_suffix("").parts): ast.parse(file.read_text())
        for file in sorted(_PACKAGE.rglob("*.py"))
        if "_pb2" not in file.name
    }
    return in_modules(modules)


def in_modules(modules):
    """Every `Wording` in these parsed modules, which are given by name."""
    anywhere = {}
    for module in modules.values():
        anywhere |= _remedy_positions(module)
    found = set()
    for module_name, module in modules.items():
        positions = anywhere | _remedy_positions(module)  # private helpers can share a name
        constants = _assignments(module.body)
        for name, scope in _scopes(module, module_name):
            variables = _assignments(ast.walk(scope))
            for remedy in *variables.get("remedy", ()), *_remedy_expressions(scope, positions):
                found.update(Wording(name, text) for text in _texts(remedy, constants | variables))
    return found


def _remedy_positions(module):
    """The place of `remedy` among the arguments of each function or class that takes one."""
    positions = {}
    for node in ast.walk(module):
        if isinstance(node, _FUNCTIONS):
            parameters = [each.arg for each in node.args.args if each.arg != "self"]
        elif isinstance(node, ast.ClassDef):
            parameters = [each.target.id for each in node.body if isinstance(each, ast.AnnAssign)]
        else:
            continue
        if "remedy" in parameters:
            positions[node.name] = parameters.index("remedy")
    return positions


def _scopes(node, prefix):
    """Each function and method with its name. Other statements go by their module's or class's."""
    for child in node.body:
        if isinstance(child, ast.ClassDef):
            yield from _scopes(child, f"{prefix}.{child.name}")
        elif isinstance(child, _FUNCTIONS):
            yield f"{prefix}.{child.name}", child
        else:
            yield prefix, child


def _assignments(statements):
    """All that is assigned to each name."""
    values = {}
    for statement in statements:
        if isinstance(statement, ast.Assign):
            targets = statement.targets
        elif isinstance(statement, ast.AugAssign | ast.AnnAssign | ast.NamedExpr):
            targets = [statement.target]
        else:
            continue
        for target in targets:
            # In `problem, remedy = ...`, each name is taken to get all of the value.
            for name in target.elts if isinstance(target, ast.Tuple) else [target]:
                if isinstance(name, ast.Name) and statement.value:
                    values.setdefault(name.id, []).append(statement.value)
    return values


def _remedy_expressions(scope, positions):
    returns_remedies = isinstance(scope, _FUNCTIONS) and "remedy" in scope.name
    for node in ast.walk(scope):
        if returns_remedies and isinstance(node, ast.Return) and node.value:
            yield node.value
        if not isinstance(node, ast.Call):
            continue
        yield from (keyword.value for keyword in node.keywords if keyword.arg == "remedy")
        position = positions.get(ast.unparse(node.func).rpartition(".")[2])
        if position is not None:
            yield from node.args[position : position + 1]


def _texts(node, values):
    """The literal texts in an expression. A single word is left out: it may be a key or a name."""
    if isinstance(node, ast.Constant):
        if isinstance(node.value, str) and " " in node.value and any(map(str.isalpha, node.value)):
            yield flat(node.value)
    elif isinstance(node, ast.Name):
        others = {name: value for name, value in values.items() if name != node.id}
        for value in values.get(node.id, ()):
            yield from _texts(value, others)
    elif isinstance(node, ast.IfExp):  # its condition is no part of the text
        yield from _texts(node.body, values)
        yield from _texts(node.orelse, values)
    elif not isinstance(node, ast.Attribute):  # which is a value from elsewhere, or a method
        for child in ast.iter_child_nodes(node):
            yield from _texts(child, values)
