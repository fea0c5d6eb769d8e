"""Compiles templates in Jinja's immutable sandbox, configured as in `transformers`."""

from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenport.chat.sandbox import costs, runtime, template_analysis
from tokenport.chat.sandbox.generator import TemplateCodeGenerator
from tokenport.chat.sandbox.json_size import measure_json
from tokenport.chat.sandbox.limiter import get_limiter
from tokenport.errors import LoadError

GENERATION_MARK = "_generation_mark"


class CompiledTemplate:
    def __init__(self, source: str) -> None:
        measure_json.compile()  # A probe's time limit could not include this.
        try:
            tree = _SANDBOX.parse(source)
            self.reads_parts = template_analysis.has_content_loop(tree)
            template = _SANDBOX.from_string(_insert_deadline_checks(tree))
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(f"chat template, line {error.lineno}: {error.message}") from None
        except (SyntaxError, RecursionError, MemoryError) as error:  # Python's, for deep nesting
            raise LoadError(f"chat template: {error}") from None
        self.source, self._render, self._blocks = source, template.root_render_func, template.blocks
        self.has_generation_blocks = "endgeneration" in source
        self.has_developer_role = '"developer"' in source or "'developer'" in source

    def run(self, variables: dict[str, Any]) -> str:
        """Requires an active `RenderLimiter`."""
        context = Context(_SANDBOX, _SANDBOX.globals | variables, None, self._blocks)
        return "".join(self._render(context))


def _insert_deadline_checks(tree: nodes.Template) -> nodes.Template:
    """Inserts a filter, which reads the clock, where Jinja's code would loop without doing so."""
    node: Any
    for node in list(tree.find_all((nodes.For, nodes.Call, nodes.Filter, nodes.Test))):
        field, name = ("test", "default") if isinstance(node, nodes.For) else ("dyn_args", "list")
        if value := getattr(node, field):
            setattr(node, field, nodes.Filter(value, name, [], [], None, None, lineno=value.lineno))
    tree.set_environment(_SANDBOX)
    return tree


class _GenerationBlock(Extension):
    """`{% generation %}` writes the variable `GENERATION_MARK` before and after its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        mark = nodes.Output([nodes.Name(GENERATION_MARK, "load")])
        return nodes.Scope([mark, *body, mark])


class _DictFactory:
    """Replaces `dict`, which would let a template call `dict.update(message, ...)`."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *mappings: Any, **items: Any) -> dict[Any, Any]:
        return dict(*mappings, **items)


def _raise_exception(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _format_current_time(pattern: str) -> str:
    get_limiter().reserve_bytes(costs.estimate_format(pattern, " " * 32))
    return datetime.now().strftime(pattern)


class _Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = TemplateCodeGenerator
    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(extensions=[loopcontrols, _GenerationBlock], optimized=False)
        self.trim_blocks = self.lstrip_blocks = True
        self.undefined = runtime.TemplateUndefined
        mod = self.binop_table["%"] = runtime.compute_remainder
        self.binop_table |= {"*": runtime.compute_product, "**": runtime.compute_power}
        self.filters = {n: runtime.wrap_filter_with_limits(n, f) for n, f in self.filters.items()}
        self.filters["tojson"] = jinja2.pass_context(lambda _, *a, **k: runtime.to_json(*a, **k))
        # These tests use `%`, which formats if `value` is a string.
        self.tests["odd"] = jinja2.pass_context(lambda _, value: mod(value, 2) == 1)
        self.tests["even"] = jinja2.pass_context(lambda _, value: mod(value, 2) == 0)
        self.tests["divisibleby"] = jinja2.pass_context(lambda _, value, num: mod(value, num) == 0)
        del self.globals["lipsum"]
        self.globals.update(raise_exception=_raise_exception, strftime_now=_format_current_time)
        self.globals.update(namespace=runtime.Namespace, dict=_DictFactory())
        self.globals[GENERATION_MARK] = ""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in (str, LoopContext, runtime.Namespace):  # The same result, but faster.
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


_SANDBOX = _Sandbox()
