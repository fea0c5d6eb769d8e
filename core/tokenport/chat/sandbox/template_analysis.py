"""Derives properties of a template from its syntax tree."""

from collections import Counter

from jinja2 import nodes


def has_content_loop(tree: nodes.Template) -> bool:
    """Whether it loops over the content of a message that an outer loop provides, as vLLM tests."""
    aliases, loops = _find_message_aliases(tree), list(tree.find_all(nodes.For))
    targets = [loop.target for loop in loops if _get_path(loop.iter) in aliases]
    contents = {f"{target.name}.content" for target in targets if isinstance(target, nodes.Name)}
    if any(_get_path(loop.iter) in contents for loop in loops):
        return True
    content_names: dict[int, set[str]] = {}  # For a loop in a macro: the parameters with a content.
    for macro in tree.find_all(nodes.Macro):
        arguments: list[tuple[str, nodes.Expr]] = []
        for call in tree.find_all(nodes.Call):
            if _get_path(call.node) == macro.name:
                arguments += zip((arg.name for arg in macro.args), call.args, strict=False)
                arguments += ((keyword.key, keyword.value) for keyword in call.kwargs)
        names = {name for name, value in arguments if _get_path(value) in contents}
        for loop in macro.find_all(nodes.For):
            content_names.setdefault(id(loop), set()).update(names)
    named = [(id(loop), loop.iter.name) for loop in loops if isinstance(loop.iter, nodes.Name)]
    return any(name in content_names.get(loop_id, {"content"}) for loop_id, name in named)


def find_repeated_keys(loop: nodes.For) -> list[tuple[str, str]]:
    """Returns each `(name, key)` of the loop's target that its body reads more than once.

    Returns none if the body assigns that name, or has code that Jinja puts in a nested function.
    """
    body, target = nodes.Scope(loop.body), _get_path(loop.target)
    is_assigned = any(n.name == target and n.ctx != "load" for n in body.find_all(nodes.Name))
    has_loop_function = any(inner.test or inner.recursive for inner in body.find_all(nodes.For))
    if is_assigned or has_loop_function or any(body.find_all((nodes.Macro, nodes.CallBlock))):
        return []
    paths = Counter(map(_get_path, body.find_all((nodes.Getattr, nodes.Getitem))))
    reads = (str(path).partition(".") for path, count in paths.items() if count > 1)
    return [(name, key) for name, _, key in reads if name == target]


def _get_path(node: nodes.Node | None) -> str | None:
    """Returns `a.b` for `a.b` and `a["b"]`, ignoring filters, tests and slices."""
    match node:
        case nodes.Filter() | nodes.Test() | nodes.Getitem(arg=nodes.Slice()):
            return _get_path(node.node)
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=key)):
            return f"{_get_path(node.node)}.{key}"
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
    return node.name if isinstance(node, nodes.Name) else None


def _find_message_aliases(tree: nodes.Template) -> set[str | None]:
    """Returns `messages` and every path that it is assigned to, directly or indirectly."""
    copies = []
    for assignment in tree.find_all(nodes.Assign):
        target, value = _get_path(assignment.target), assignment.node
        if isinstance(value, nodes.Call) and _get_path(value.node) == "namespace":
            copies += [(f"{target}.{item.key}", _get_path(item.value)) for item in value.kwargs]
        elif target:
            copies.append((target, _get_path(value)))
    aliases: set[str | None] = {"messages"}
    while new_aliases := {target for target, source in copies if source in aliases} - aliases:
        aliases |= new_aliases
    return aliases
