"""Generated code against Jinja's own in `transformers`, and the limits on any template."""

import json
import sys
import tracemalloc
from collections import OrderedDict
from contextlib import contextmanager

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from tests.support.chat_models import read_template
from tests.support.chat_requests import QUESTION, SYSTEM, make_message, make_tool
from tokenport import InvalidRequestError, LimitError, LoadError, supervisor
from tokenport.chat import ChatTemplate
from tokenport.chat.sandbox import limiter
from tokenport.chat.sandbox.json_size import SCRATCH, measure_json

VALUES = [
    None,
    True,
    3,
    -2.5,
    "",
    " a <b>\nc %s {} ",
    [],
    ["b", "a", "b"],
    [{"role": "r", "n": 2}, {"n": 1}],
    {},
    {"role": "r", "items": [1], "get": 2, "startswith": 3, "n": {"role": None}},
]
# Each is tried with every value as `x`, and with none.
EXPRESSIONS = """
x.role; x['role']; x.n.role; x.other.role; x['items']; x.items() | list; x.get('role', 1); x[0]
x[-1].n; x[1:]; x[::-1]; x[x]; x.keys() | list; x.values() | list; x.startswith(' a')
x.endswith(('a', ' ')); x.get(key='role'); x.strip(); x.split(); x.rsplit(' ', 1); x.splitlines()
x.replace('a', 'bb'); x.format(1); x.upper().center(20); x.join(['a', 'b']); ', '.join(x)
x.lstrip(" a")
x.copy(); x.count('b'); x.encode(); x.partition('a'); x + x; x + 1; 'a' + x + 'b'; (x + x) | length
x ~ 1 ~ x; (x ~ x) | length; x * 2; 2 * x; x ** 2; x % 2; '%5s|%s' % (x, x); '{:>{}}'.format(x, 9)
[x, x] + [1]; (x, 1); {'k': x}; x in [3, '']; 'a' in x; x == x; x if x; not x; x or 1
x is string; x is defined; x is undefined; x is none; x is true; x is false; x is mapping
x is iterable; x is sequence; x is odd; x is divisibleby 3; x.role is defined; 1 is none
x | length; x | trim; x | trim(' a'); x | tojson; x | tojson(indent=2); x | tojson(true, '\t')
x | tojson(separators=(',', ':'), sort_keys=true); x | string; x | list; x | first; x | last
x | default('d'); x | join; x | join(d='-', attribute='n'); x | items | list; x | dictsort
x | sort; x | unique | list; x | reverse | list; x | map('upper') | join; x | map('tojson') | list
x | map(attribute='n') | sum; x | selectattr('role') | list; x | reject('eq', 'b') | list
x | groupby('n'); x | batch(2, 0) | list; x | indent(2, true); x | replace('a', x); x | title
x | int; x | round; x | max; x | wordwrap(3); x | truncate(5); '%s' | format(x); x | attr('role')
x | safe + '<'; '<' + x | e; range(x) | list; dict(a=x); dict.fromkeys(x); namespace(a=x)
namespace(a=x).a; range(*x) | list; cycler(x, 1).next(); x.pop(); x.__class__; x.update({})
"""
STATEMENTS = [
    "{% for i in x %}{{ i }}{{ loop.index0, loop.index, loop.first, loop.last }}{% endfor %}",
    "{% for i in x %}{{ loop.length, loop.revindex, loop.revindex0 }}{% endfor %}",
    "{% for i in x | select %}{{ loop.previtem }}/{{ loop.nextitem }};{% endfor %}",
    "{% for i in x if i %}{{ loop.index }}{{ loop.last }}{% else %}none{% endfor %}",
    "{% for i in x %}{{ loop.cycle(1, 2) }}{{ loop.changed(i) }}{{ loop['last'] }}{% endfor %}",
    "{% for i in x %}{% for j in x %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for i in x %}{% for j in range(loop.index) if loop.first %}{{ j }}{% endfor %}{% endfor %}",
    "{% for k, v in x.items() %}{{ k }}={{ v }}{% if loop.first %}{% continue %}{% endif %},"
    "{% break %}{% endfor %}",
    "{% for i in [x] recursive %}{{ loop.depth }}{{ loop(i) if i is sequence and i is not string }}"
    "{% endfor %}",
    "{% set y = 1 %}{% for i in x %}{{ y }}{% set y = i %}{{ y }}{% endfor %}{{ y }}{{ i }}",
    "{% for i in x %}{% if loop.first %}{% set y = i %}{% endif %}{{ y }}{% endfor %}",
    "{% set a, b = x, 2 %}{% with a = b %}{{ a }}{% endwith %}{{ a }}",
    "{% set ns = namespace(s=x) %}{% for i in 'ab' %}{% set old = ns.s %}"
    "{% set ns.s = ns.s + x + x %}{{ old }}{% endfor %}{{ ns.s }}{{ ns.other }}{{ ns['s'] }}",
    "{% set ns = namespace(s='-' * 300) %}{% for i in 'abc' %}{% set ns.old = ns.s if loop.first "
    "else ns.old %}{% set ns.s = ns.s + x %}{% endfor %}{{ ns.old }}{{ ns.s }}",
    "{% set x.a = 1 %}",
    "{% set ns = namespace() %}{% set ns.a %}{{ x }}!{% endset %}{{ ns.a }}",
    "{% set y | upper %}a{{ x }}{% endset %}{{ y }}{% filter trim %} {{ x }} {% endfilter %}",
    "{% macro f(a, b=2) %}{{ a.role }}{{ b }}{% endmacro %}{{ f(x) }}{{ f(b=x) }}",
    "{% macro f() %}{{ varargs }}{{ kwargs }}{{ caller(1) }}{% endmacro %}"
    "{% call(n) f(x, k=x) %}{{ n }}{% endcall %}",
    "{% for i in x %}{% macro f() %}{{ loop.index }}{% endmacro %}{{ f() }}{% endfor %}",
    "{% set y = x %}{% block b %}{{ y }}{% endblock %}{{ self.b() }}",
    "{% for i in x %}{% block b scoped %}{{ i }}{{ loop.index }}{% endblock %}{% endfor %}",
    "{% autoescape true %}{{ x }}{{ x ~ '<' | safe }}{% endautoescape %}",
    "{% if x %}{{ x | no_such_filter }}{% endif %}",
    "{% macro f(a=b, b=x) %}{{ a is defined }}{% for i in [1] %}{{ b }}{% endfor %}{% endmacro %}"
    "{{ f() }}{{ f(b=1) }}",
    "{% macro f() %}{{ y_1 is defined }}{% endmacro %}{{ f() }}{% set y_1 = x %}{{ f() }}",
    "{% set ns = namespace(f=none) %}{% for i in [1] %}{% set y = x %}{% macro f() %}{{ y }}"
    "{% endmacro %}{% set ns.f = f %}{{ ns.f() }}{% endfor %}{{ ns.f() }}",
    # A key that a loop reads repeatedly is cached for one iteration.
    "{% for i in x %}{{ i.role }}{{ i['role'] }}{{ i.n if i.n else i.role }}{% endfor %}",
    "{% for i in x %}{{ i.n }}{% set i = {'n': 7} %}{{ i.n }}{% endfor %}",
    "{% for i in x %}{{ i.n }}{% for i in x %}{{ i.n, i.n }}{% endfor %}{{ i.n }}{% endfor %}",
    "{% for i in x %}{{ i.n }}{% for j in x if i.n %}{{ i.n }}{% endfor %}{% endfor %}",
    "{% for i in x %}{% macro f() %}{{ i.n }}{% endmacro %}{{ f(), i.n }}{% endfor %}",
    "{% for i in [namespace(n=x)] %}{{ i.n }}{% set i.n = 1 %}{{ i.n }}{% endfor %}",
    "{% for i in [cycler(x, 1)] %}{{ i.current }}{{ i.next() }}{{ i.current }}{% endfor %}",
    "{% for i in [{'{}': x}] %}{{ i['{}'] }}{{ i['{}'] }}{% endfor %}",
    "{% for i in [1, 2] %}{{ x }}{% if i == 1 %}{% set x = i %}{% endif %}{{ x }}{% endfor %}",
]
SOURCES = [
    *(
        f"{{{{ {expression} }}}}"
        for line in EXPRESSIONS.split("\n")
        if line
        for expression in line.split("; ")
    ),
    *STATEMENTS,
]


def try_render(render, *arguments, **variables):
    try:
        return render(*arguments, **variables)
    except Exception as error:
        assert not isinstance(error, LimitError)
        return None


def test_generated_code_equals_jinjas():
    render_count, mismatches = 0, []
    for source in SOURCES:
        template, reference = ChatTemplate(source, {}), _compile_jinja_template(source)
        for variables in [{}, *({"x": value} for value in VALUES)]:
            expected = try_render(reference.render, **variables)
            render_count += expected is not None
            actual = try_render(template.render, [QUESTION], **variables)
            if actual != expected and " at 0x" not in str(expected):
                mismatches.append((source, variables, actual, expected))
    assert not mismatches
    assert render_count > 7 * len(SOURCES)


@pytest.mark.parametrize(
    "expression",
    [
        "messages.__class__.__name__",
        "messages.pop()",
        "m.pop('role')",
        "m['clear']()",
        "m.__class__.__name__",
        "m.role.__class__.__name__",
        "'{0.__class__.__name__}'.format(m.role)",
        "loop._iterator.x",
        "namespace().__dict__.x",
        "(messages | select).gi_frame.f_locals",
        "raise_exception.__globals__.x",
    ],
)
def test_templates_run_in_the_sandbox(expression):
    source = "{% for m in messages %}{{ " + expression + " }}{% endfor %}"
    with pytest.raises(InvalidRequestError, match="unsafe"):
        ChatTemplate(source, {}).render([QUESTION])


@pytest.mark.parametrize(
    "source", ["{% break %}", "{% set ns._a = 1 %}", "{{ " + "(" * 999 + " }}"]
)
def test_uncompilable_template_raises_load_error(source):
    with pytest.raises(LoadError):
        ChatTemplate(source, {})


def make_endless_loop(body, before=""):
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}"
    return before + loops + body + "{% endfor %}{% endfor %}"


def make_growing_loop(start, step):
    return make_endless_loop(f"{{% set ns.v = {step} %}}", f"{{% set ns = namespace(v={start}) %}}")


@pytest.mark.parametrize(
    "source",
    [
        make_endless_loop(""),
        "{% for a in range(99999) if a not in (range(99999) | list) %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(99) }}",
        "{% for a in [0] recursive %}{{ loop([1, 2]) if loop.depth < 99 }}{% endfor %}",
        "{{ range(99999) | reject('in', range(99999) | list) | list }}",
        "{{ ([[1] * 99] * 19999) | sum(start=[]) }}",
        "{{ ([[1] * 99] * 19999) | tojson(indent=0) }}",
    ],
)
def test_running_time_is_limited(source):
    with pytest.raises(LimitError, match="time limit"):
        ChatTemplate(source, {}).render([QUESTION], max_seconds=0.02)


@contextmanager
def set_supervisor(callback):
    token = supervisor.set(callback)
    try:
        yield
    finally:
        supervisor.reset(token)


@contextmanager
def record_reservations():
    """The running totals of reserved bytes."""
    totals = [0]
    with set_supervisor(lambda size: totals.append(totals[-1] + size)):
        yield totals


OVERSIZED_EXPRESSIONS = """
'x' * 10**10; [1] * 10**10; ['x' * 9999] * 9999; 9 ** (9**9); 'x' | center(10**10)
'x'.ljust(10**10); '%9999999999d' % 1; '%*d' % (10**10, 1); '{:9999999999}'.format(1)
'{:{}}'.format(1, '9999999999'); '%9999999999d' | format(1); '%9999999999d' is odd
('x' * 99999) | replace('x', 'y' * 99999); ('x' * 99999).replace('', 'y' * 99999)
range(99999) | join('x' * 99999); ('x' * 99999).join('y' * 99999); 'a\\nb' | indent(10**10)
[1] | tojson(indent=10**10); [1] | batch(10**10, 0) | list; '\\t'.expandtabs(10**10)
1.5 | round(10**10, 'ceil'); (1).to_bytes(10**10); dict.fromkeys(range(9999), 'x' * 99999)
range(99999) | map(attribute='a', default='x' * 99999) | list; ('f' * 99999) | int(base=16)
('<>' * 10**5) | striptags; ('a' * 10**5).rfind('ab' + 'a' * 50000); strftime_now('%999999999Y')
"""


@pytest.mark.parametrize(
    "source",
    [
        *(
            f"{{{{ {expression} }}}}"
            for line in OVERSIZED_EXPRESSIONS.split("\n")
            if line
            for expression in line.split("; ")
        ),
        make_growing_loop("'x'", "ns.v + ns.v"),
        make_growing_loop("'x'", "ns.v ~ ns.v"),
        make_growing_loop("3", "ns.v * ns.v"),
        make_growing_loop("[]", "[ns.v, ns.v]"),
        make_growing_loop("[]", "dict(a=ns.v, b=ns.v)"),
        make_growing_loop("'x'", "ns.v | tojson"),
        make_growing_loop("0", "namespace(rest=ns.v, text='x' * 9999)"),
        make_growing_loop("0", "namespace(rest=ns.v, text=('x' * 9999 + ' y').split()[0])"),
        make_endless_loop("{{ 'x' * 200 }}"),
        "{% set all %}" + make_endless_loop("{{ 'x' * 9999 }}") + "{% endset %}",
        "{% macro f() %}{{ f(varargs, varargs) }}{% endmacro %}{{ f() }}",
    ],
)
def test_memory_is_limited_and_reserved_before_use(source, monkeypatch):
    monkeypatch.setattr(limiter, "MAX_PROMPT_CHARACTERS", 1 << 21)
    monkeypatch.setattr(limiter, "MAX_BYTES", 1 << 23)
    template = ChatTemplate(source, {})
    tracemalloc.start()
    try:
        with record_reservations() as totals, pytest.raises(LimitError) as error:
            template.render([QUESTION])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "time limit" not in str(error.value)
    assert peak < max(totals) + (4 << 20)


@pytest.mark.parametrize("value", [*VALUES, VALUES, -(2**63), -1.2345678901234567e-308, {1.5: 2}])
def test_measured_length_is_an_upper_bound_of_the_json(value):
    length = measure_json.run(id(value), SCRATCH)
    assert len(text := json.dumps(value).replace("\\n", "\n")) <= length <= 28 * len(text)


def test_measurement_declines_other_types_and_unbounded_values():
    cycle, shared, nested = [], ["a"], []
    cycle.append(cycle)
    for _ in range(20):
        shared, nested = [shared, shared], [{"key": nested}]
    wide = [[0] * (1 << 14), dict.fromkeys(range(1 << 13))]
    for value in [("a",), [2**64], [b"a"], OrderedDict(a=1), cycle, shared, nested, *wide]:
        assert measure_json.run(id(value), SCRATCH) == -1


@pytest.mark.parametrize("start", [0, 0xD7F0, 0xFFF0])
def test_tojson_of_a_string_equals_json_and_does_not_enlarge_the_string(start):
    text = "".join(map(chr, range(start, start + 0x3000)))
    byte_count = sys.getsizeof(text)
    prompt = ChatTemplate("{{ x | tojson }}", {}).render([QUESTION], x=text)
    assert prompt == json.dumps(text, ensure_ascii=False)
    assert sys.getsizeof(text) == byte_count


@pytest.mark.parametrize("indent", [None, 4])
def test_small_json_peaks_below_the_unreserved_memory(indent):
    value = ["🦉", *[""] * 200]
    for _ in range(30):
        value = [value]
    template = ChatTemplate("{{ x | tojson(indent=indent) }}", {})
    tracemalloc.start()
    try:
        prompt = template.render([QUESTION], x=value, indent=indent)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert prompt == json.dumps(value, ensure_ascii=False, indent=indent)
    assert peak_bytes < limiter.UNRESERVED_BYTES


@pytest.mark.parametrize("character", ["x", '"', "\1", "🦉", "🦉" + "\1" * 19])
@pytest.mark.parametrize("expression", ["tools | tojson", "(tools,) | tojson(ensure_ascii=true)"])
def test_tojson_reserves_its_peak_memory(expression, character):
    tools = [make_tool("f", description=character * (1_000_000 // len(character)))]
    template = ChatTemplate(f"{{{{ ({expression}) | length }}}}", {})
    tracemalloc.start()
    try:
        with record_reservations() as totals:
            template.render([QUESTION], tools)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < max(totals) + limiter.UNRESERVED_BYTES


@pytest.mark.parametrize(
    "source",
    [
        "{% macro f(n) %}{{ f(n - 1) if n > 1 else 'end' }}{% endmacro %}{{ f(depth) }}",
        "{% for n in [depth] recursive %}{{ loop([n - 1]) if n else 'end' }}{% endfor %}",
    ],
)
def test_call_depth_limit_is_128(source):
    template = ChatTemplate(source * 2, {})
    assert template.render([QUESTION], depth=128) == "endend"
    with pytest.raises(LimitError, match="nests over 128 calls"):
        template.render([QUESTION], depth=129)


@pytest.mark.parametrize(
    "expression",
    ["(ns.v,)", "[ns.v] + []", "{'a': ns.v}", "dict(a=ns.v)", "(ns.v, 0)[:1]", "[ns.v] | list"],
)
def test_value_depth_limit_is_256(expression):
    template = ChatTemplate(
        "{% set ns = namespace(v=0) %}{% for _ in range(depth) %}"
        f"{{% set ns.v = {expression} %}}{{% endfor %}}{{{{ ns.v }}}}",
        {},
    )
    assert len(template.render([QUESTION], depth=256)) > 2 * 256
    with pytest.raises(LimitError, match="nests over 256 values"):
        template.render([QUESTION], depth=257)


@pytest.mark.parametrize("depth", [200, 20_000])
@pytest.mark.parametrize(
    "parts", [("{{ ", "[", "]", " }}"), ("", "{% if a %}", "{% endif %}", "")], ids=["list", "if"]
)
def test_deeply_nested_source_does_not_load(parts, depth):
    prefix, opening, closing, suffix = parts
    with pytest.raises(LoadError, match="chat template"):
        ChatTemplate(prefix + opening * depth + closing * depth + suffix, {}).render([QUESTION])


def test_supervisor_exception_propagates():
    def cancel(size):
        raise ConnectionError

    with set_supervisor(cancel), pytest.raises(ConnectionError):
        ChatTemplate(make_endless_loop(""), {}).render([QUESTION])


def test_only_the_prompt_stays_reserved():
    source = "{% for i in range(200) %}{% set copy = messages[0].content + 'x' %}{% endfor %}"
    with record_reservations() as totals:
        prompt = ChatTemplate(source + "{{ messages[0].content }}.", {}).render(
            [make_message("user", "x" * 2_000_000)]
        )
    assert len(prompt) < totals[-1] < 1.1 * len(prompt)


TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def test_repeated_large_tool_is_rejected_before_memory_grows():
    template = ChatTemplate(read_template("mistral-nemo-instruct"), TOKENS)
    messages = [QUESTION, make_message("assistant", "Hm.")] * 8192
    for large_tool in (
        make_tool("f", description="x" * 400_000),
        make_tool("f", {"title": "x" * 400_000}),
    ):
        with record_reservations() as totals, pytest.raises(LimitError, match="characters"):
            template.render(messages, [large_tool])
        assert max(totals) < 256 << 20


def test_deepseek_template_appends_system_messages_without_recopying_them(monkeypatch):
    copied_lengths, join_strings = [], limiter.RenderLimiter.join_strings

    def record_length(self, pieces):
        copied_lengths.append(sum(map(len, pieces)))
        return join_strings(self, pieces)

    monkeypatch.setattr(limiter.RenderLimiter, "join_strings", record_length)
    template = ChatTemplate(read_template("deepseek-r1"), TOKENS)
    prompt = template.render([SYSTEM | {"content": "x" * 2000}] * 16_384)
    assert prompt.count("\n\n") == 16_383
    assert len(prompt) <= sum(copied_lengths) <= 3 * len(prompt)
