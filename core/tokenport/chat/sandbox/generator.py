"""Compiles a template to Python code with inline fast paths.

Jinja's own code calls its environment for every attribute, method and loop variable. This code
first tests for the exact type that a conversation has there, mostly `dict` or `str`, for which the
sandbox's result is known at compile time. For any other value it calls the sandbox. Scopes, macros
and blocks are left to Jinja's generator.
"""

from collections.abc import Iterable
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.idtracking import VAR_LOAD_ALIAS, VAR_LOAD_RESOLVE, VAR_LOAD_UNDEFINED

from tokenport.chat.sandbox.template_analysis import find_repeated_keys

_DICT_ATTRIBUTES = frozenset(dir(dict))
# Methods that neither modify their subject nor create a large value, with the subject's type.
_SAFE_METHODS = dict.fromkeys(("get", "items", "keys", "values"), "dict")
_SAFE_METHODS |= {"startswith": "str", "endswith": "str"}
_STRIP_METHODS = ("strip", "lstrip", "rstrip")
_TYPE_TESTS = {"undefined": "isinstance({}, Undefined)", "string": "isinstance({}, str)"}
_IDENTITY_TESTS = {"none": "{} is None", "true": "{} is True", "false": "{} is False"}
_TESTS = {"defined": "not isinstance({}, Undefined)", **_TYPE_TESTS, **_IDENTITY_TESTS}
_FILTERS = {"length": "len", "count": "len", "tojson": "dump_json", "trim": "strip_text"}
_LOOP_ATTRIBUTES = {
    "index0": "{i}",
    "index": "{i} + 1",
    "first": "{i} == 0",
    "last": "{i} + 1 == len({items})",
    "length": "len({items})",
    "revindex": "len({items}) - {i}",
    "revindex0": "len({items}) - {i} - 1",
    "previtem": "{items}[{i} - 1] if {i} else undefined('there is no previous item')",
    "nextitem": "{items}[{i} + 1] if {i}+1 < len({items}) else undefined('there is no next item')",
}
_IMPORTS = """from time import monotonic
from jinja2.runtime import markup_join as unlimited_markup_join
from tokenport.chat.sandbox.limiter import get_limiter
from tokenport.chat.sandbox.runtime import Namespace, add_operands, add_to_attribute, bind_method
from tokenport.chat.sandbox.runtime import call_function, dump_json, get_attributes, strip_text
from tokenport.chat.sandbox.runtime import to_sequence, to_text
str_join = lambda values: get_limiter().join_strings([to_text(value) for value in values])
markup_join = lambda values: get_limiter().track_value(unlimited_markup_join(values))"""


class TemplateCodeGenerator(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        self._namespaces = {reference.name for reference in node.find_all(nodes.NSRef)}
        # For the arguments of each undefined value, the constant that holds it.
        self._undefined: dict[str, str] = {}
        # For each inlined `loop`, the variables with its index and its items.
        self._loops: dict[str, dict[str, str]] = {}
        # For a loop's target and a key that is read repeatedly, the variable that caches the value.
        self._cached_keys: dict[tuple[str, str], str] = {}
        super().visit_Template(node, frame)
        for line in _IMPORTS.splitlines():  # These come last, to replace Jinja's of the same name.
            self.writeline(line)
        for arguments, constant in self._undefined.items():
            self.writeline(f"{constant} = environment.undefined({arguments})")

    def _declare_undefined(self, name: str, subject: str = "missing") -> str:
        """Returns the constant for an undefined variable, or for a key that `subject` lacks."""
        constant = f"undefined_{len(self._undefined)}"
        return self._undefined.setdefault(f"obj={subject}, name={name!r}", constant)

    def write_commons(self) -> None:
        super().write_commons()
        self.writeline("limiter = get_limiter(); concat = limiter.close_output")
        self.writeline("get_attr, get_item = environment.getattr, environment.getitem")
        self.writeline("get_variable = context.parent.get")

    def pop_assign_tracking(self, frame: Frame) -> None:
        if self.blocks and frame.toplevel:
            super().pop_assign_tracking(frame)
        else:
            self._assign_stack.pop()

    def enter_frame(self, frame: Frame) -> None:
        if frame.loop_frame:
            self.writeline("if monotonic() > limiter.next_check: limiter.check_limits()")
        if self.blocks:  # Only blocks read what the template has put in its context.
            return super().enter_frame(frame)
        # Jinja would assign `missing` to an undefined variable, and test for that at every read.
        for variable, (action, source) in frame.symbols.loads.items():
            undefined = self._declare_undefined(variable.split("_", 2)[2])
            if action == VAR_LOAD_RESOLVE:
                self.writeline(f"{variable} = get_variable({source!r}, {undefined})")
            elif action in (VAR_LOAD_ALIAS, VAR_LOAD_UNDEFINED):
                self.writeline(f"{variable} = {source or undefined}")

    def leave_frame(self, frame: Frame, with_python_scope: bool = False) -> None:
        for variable in () if with_python_scope else frame.symbols.loads:
            self.writeline(f"{variable} = {self._declare_undefined(variable.split('_', 2)[2])}")

    def visit_Name(self, node: nodes.Name, frame: Frame) -> None:
        variable = frame.symbols.ref(node.name)
        if self.blocks or node.ctx != "load" or self.parameter_is_undeclared(variable):
            return super().visit_Name(node, frame)
        self.write(variable)

    def buffer(self, frame: Frame) -> None:
        frame.buffer = self.temporary_identifier()
        self.writeline(f"{frame.buffer} = limiter.open_output()")

    def blockvisit(self, body: Iterable[nodes.Node], frame: Frame) -> None:
        if frame.buffer is not None:
            return super().blockvisit(body, frame)
        self.buffer(frame)  # Jinja would yield each piece, and the limiter could not count them.
        super().blockvisit(body, frame)
        self.writeline(f"yield concat({frame.buffer})")

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        if (used := _find_loop_attributes(node)) is None:
            return super().visit_For(node, frame)
        inner = frame.inner()
        inner.loop_frame = True
        index, items = self.temporary_identifier(), self.temporary_identifier()
        loop = inner.symbols.declare_parameter("loop")
        inner.symbols.analyze_node(node, for_branch="body")
        needs_items = any("{items}" in _LOOP_ATTRIBUTES[name] for name in used)
        self.newline(node)
        self._emit(frame, f"{items} = {'to_sequence' if needs_items else ''}(", node.iter, ")")
        self.writeline(f"{index} = -1")  # A counter is faster than `enumerate`.
        self.writeline("for ")
        self._emit(inner, node.target, f" in {items}:")
        self.indent()
        self.writeline(f"{index} += 1" if used else "")
        self.enter_frame(inner)
        self._loops[loop] = {"i": index, "items": items}
        outer_keys = self._cached_keys.copy()
        for name, key in find_repeated_keys(node):
            self._cached_keys[inner.symbols.ref(name), key] = cache = self.temporary_identifier()
            self.writeline(f"{cache} = None")
        self.blockvisit(node.body, inner)
        del self._loops[loop]
        self._cached_keys = outer_keys
        self.outdent()
        self.leave_frame(inner)

    def visit_Output(self, node: nodes.Output, frame: Frame) -> None:
        if frame.eval_ctx.autoescape or frame.eval_ctx.volatile:
            return super().visit_Output(node, frame)
        for child in node.nodes:
            for part in child.nodes if isinstance(child, nodes.Concat) else [child]:
                self._write_sum(_flatten_sum(part), frame)

    def _write_sum(self, summands: list[nodes.Expr], frame: Frame) -> None:
        """If all `summands` are strings, appends each to the output without concatenating them."""
        parts, tests = [], []
        for summand in summands:
            if (literal := _get_literal(summand)) is not None:
                parts.append(repr(literal))
            else:
                parts.append(variable := self.temporary_identifier())
                tests.append(f"type({variable}) is not str")
                self.newline(summand)
                self._emit(frame, f"{variable} = ", summand)
        values, output = ", ".join(parts), frame.buffer
        fast = f"{output}.append({values})" if len(parts) == 1 else f"{output}.extend(({values}))"
        if tests:
            general = f"{output}.append(to_text(add_operands({values})))"
            self.writeline(f"if {' or '.join(tests)}: {general}")
        self.writeline(f"else: {fast}" if tests else fast)

    def visit_Assign(self, node: nodes.Assign, frame: Frame) -> None:
        target, (first, *others) = node.target, _flatten_sum(node.node)  # type: ignore[arg-type]
        match target, first:
            case nodes.NSRef(name=name, attr=key), nodes.Getattr(node=nodes.Name() as source) if (
                others and (name, key) == (source.name, first.attr)
            ):
                self.writeline(f"add_to_attribute({frame.symbols.ref(name)}, {key!r}, ", node)
                self._emit(frame, *_separate_arguments(others), ")")
            case _:
                super().visit_Assign(node, frame)

    def visit_NSRef(self, node: nodes.NSRef, frame: Frame) -> None:
        if node.attr.startswith("_"):
            self.fail(f"a namespace's attribute cannot be named {node.attr!r}", node.lineno)
        self.write(f"get_attributes({frame.symbols.ref(node.name)})[{node.attr!r}]")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name = node.node.name if isinstance(node.node, nodes.Name) else None
        if name == "loop" and (loop := self._loops.get(frame.symbols.ref(name))):
            self.write(f"({_LOOP_ATTRIBUTES[node.attr].format(**loop)})")
        elif name in self._namespaces and not node.attr.startswith("_"):
            undefined = self._declare_undefined(node.attr, "Namespace()")
            access = f"getattr({{}}, {node.attr!r}, {undefined})"
            self._write_by_type(node.node, "Namespace", access, "get_attr(", node.attr, frame)
        else:
            self._write_lookup(node.node, node.attr, "get_attr", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Slice):
            self._emit(frame, "limiter.track_value(", node.node, "[", node.arg, "])")
        elif (key := _get_literal(node.arg)) is not None:
            self._write_lookup(node.node, key, "get_item", frame)
        else:
            self._emit(frame, "get_item(", node.node, ", ", node.arg, ")")

    def _write_lookup(self, subject: nodes.Expr, key: str, fallback: str, frame: Frame) -> None:
        """Reads `key` directly from a `dict`, and otherwise by the sandbox function `fallback`."""
        if key in _DICT_ATTRIBUTES:
            return self._emit(frame, f"{fallback}(", subject, f", {key!r})")
        access = f"{{}}.get({key!r}, {self._declare_undefined(key, '{}')})"
        variable = frame.symbols.ref(subject.name) if isinstance(subject, nodes.Name) else ""
        if not (cache := self._cached_keys.get((variable, key))):
            return self._write_by_type(subject, "dict", access, f"{fallback}(", key, frame)
        self.write("(")  # Only a `dict` fills the cache, since a template cannot modify one.
        self._write_by_type(subject, "dict", f"({cache} := {access})", f"{fallback}(", key, frame)
        self.write(f" if {cache} is None else {cache})")

    def _write_by_type(
        self, subject: nodes.Expr, cls: str, access: str, fallback: str, key: str, frame: Frame
    ) -> None:
        """Writes `(<fallback>subject, key) if type(subject) is not <cls> else <access>)`.

        The first `{}` of `access` stands for `subject`, which is evaluated once. If `subject` is a
        name, it may be `missing` until the fallback. The `else` branch takes the fewest jumps.
        """
        if isinstance(subject, nodes.Name):
            variable = frame.symbols.ref(subject.name)
            self._emit(frame, f"({fallback}", subject, f", {key!r}) if type({variable}")
        else:
            variable = self.temporary_identifier()
            self._emit(frame, f"({fallback}{variable}, {key!r}) if type({variable} := ", subject)
        self.write(f") is not {cls} else {access.replace('{}', variable, 1)})")

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        is_positional = not (forward_caller or node.kwargs or node.dyn_args or node.dyn_kwargs)
        if isinstance(callee := node.node, nodes.Getattr) and is_positional:
            name = callee.attr
            strips = name in _STRIP_METHODS and None not in map(_get_literal, node.args)
            if strips or name in _SAFE_METHODS:
                self.write("limiter.track_value(" if strips else "(")
                cls, fallback = _SAFE_METHODS.get(name, "str"), "bind_method(context, "
                self._write_by_type(callee.node, cls, f"{{}}.{name}", fallback, name, frame)
                return self._emit(frame, "(", *_separate_arguments(node.args), "))")
        self._emit(frame, "call_function(context, ", callee)
        self.signature(node, frame, {"caller": "caller"} if forward_caller else None)
        self.write(")")

    def visit_Filter(self, node: nodes.Filter, frame: Frame) -> None:
        if node.name in _FILTERS and node.node and _has_no_args(node):
            return self._emit(frame, f"{_FILTERS[node.name]}(", node.node, ")")
        super().visit_Filter(node, frame)

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        # Python warns of `is` beside a literal.
        if node.name in _TESTS and _has_no_args(node) and not isinstance(node.node, nodes.Literal):
            prefix, suffix = _TESTS[node.name].split("{}")
            return self._emit(frame, f"({prefix}", node.node, f"{suffix})")
        super().visit_Test(node, frame)

    def visit_Add(self, node: nodes.BinExpr, frame: Frame) -> None:
        if isinstance(node.right, nodes.Const) and type(node.right.value) is int:
            return self._emit(frame, "(", node.left, " + ", node.right, ")")
        self._emit(frame, "add_operands(", *_separate_arguments(_flatten_sum(node)), ")")

    def _write_container(self, node: Any, frame: Frame) -> None:
        """Measures a list, dict or tuple, unless it is constant or an assignment's target."""
        is_target = getattr(node, "ctx", "load") != "load"
        is_constant = all(isinstance(item, nodes.Const) for item in node.items)
        self.write("(" if is_target or is_constant else "limiter.measure_value(")
        getattr(super(), f"visit_{type(node).__name__}")(node, frame)
        self.write(")")

    visit_List = visit_Dict = visit_Tuple = _write_container

    def _emit(self, frame: Frame, *parts: str | nodes.Node) -> None:
        for part in parts:
            if isinstance(part, str):
                self.write(part)
            else:
                self.visit(part, frame)


def _get_literal(node: nodes.Node) -> str | None:
    match node:
        case nodes.TemplateData(data=str(literal)) | nodes.Const(value=str(literal)):
            return literal
    return None


def _flatten_sum(node: nodes.Expr) -> list[nodes.Expr]:
    return [*_flatten_sum(node.left), node.right] if isinstance(node, nodes.Add) else [node]


def _separate_arguments(values: Iterable[nodes.Expr]) -> list[Any]:
    return [part for value in values for part in (", ", value)][1:]


def _has_no_args(node: nodes.Filter | nodes.Test) -> bool:
    return not (node.args or node.kwargs or node.dyn_args or node.dyn_kwargs)


def _find_loop_attributes(loop: nodes.For) -> set[str] | None:
    """Returns the attributes of `loop` that the body reads, or None if it needs Jinja's object."""
    if loop.recursive or loop.test or loop.else_ or loop.find(nodes.Block):
        return None
    body = nodes.Scope([loop.target, *loop.body])
    reads = [node for node in body.find_all(nodes.Getattr) if isinstance(node.node, nodes.Name)]
    names = [node.attr for node in reads if node.node.name == "loop"]  # type: ignore[attr-defined]
    use_count = sum(node.name == "loop" for node in body.find_all((nodes.Name, nodes.NSRef)))  # type: ignore[attr-defined]
    return set(names) if use_count == len(names) and _LOOP_ATTRIBUTES.keys() >= set(names) else None
