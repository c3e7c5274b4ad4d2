"""Small templates, one for each way that models write thoughts and calls."""

LISTING = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"


def chatml(assistant, prompt="", listing=LISTING):
    """`assistant` writes one of its turns, from the message `m`."""
    return (
        listing + "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
        "{% if m.role == 'assistant' %}"
        + assistant
        + "{% else %}{{ m.content }}{% endif %}<|im_end|>{{ '\n' }}"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}" + prompt + "{% endif %}"
    )


def each_call(body, between=""):
    return (
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + body
        + "{% if not loop.last %}{{ " + repr(between) + " }}{% endif %}{% endfor %}"
    )  # fmt: skip


THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
AS_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
TAGGED = each_call("<tool_call>\n" + AS_JSON + "}\n</tool_call>", "\n")

HERMES = chatml(THOUGHT + "{{ m.content }}" + TAGGED, SWITCH)
OPENS_THOUGHT = chatml("{{ m.content.split('</think>')[-1] }}" + TAGGED, "<think>\n")
XML = chatml(
    THOUGHT
    + "{{ m.content }}"
    + each_call(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
        "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        "\n",
    )
)
ONE_BARE_CALL = chatml(
    "{% if m.tool_calls %}{% if m.tool_calls | length > 1 %}{{ raise_exception('Only one') }}{% endif %}"
    + each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
    + "{% else %}{{ m.content }}{% endif %}"
)
LIST_WITH_IDS = chatml(
    "{% if m.tool_calls %}[TOOL_CALLS]["
    + each_call(
        "{% if c.id | length != 9 %}{{ raise_exception('Nine') }}{% endif %}"
        + AS_JSON
        + ', "id": "{{ c.id }}"}',
        ", ",
    )
    + "]{% else %}{{ m.content }}{% endif %}"
)
NAMED_BY_ID = "{% set seen = [] %}" + chatml(
    "{% set _ = seen.append(m) %}{{ m.content }}"
    + each_call("<|call_begin|>{{ c.id }}<|arguments|>{{ f.arguments | tojson }}<|call_end|>")
)
QUOTE_TOKENS = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v.items() %}{{ k }}:{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
) + chatml("{{ m.content }}" + each_call("<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>"))
PYTHON = chatml(
    "{{ m.content }}{% if m.tool_calls %}<|tool_call_start|>["
    + each_call(
        "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ ([v] | string)[1:-1] }}"
        "{{ '' if loop.last else ', ' }}{% endfor %})",
        ", ",
    )
    + "]<|tool_call_end|>{% endif %}"
)
DROPS_CALLS = chatml(
    "{{ m.content }}",
    listing="{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}"
    "{{ t.function.parameters.properties | list }}\n{% endfor %}",
)
NO_TOOLS = chatml("{{ m.content }}", listing="")
CHANNELS = LISTING + (
    "{% for m in messages %}{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}"
    "<|end|>{% else %}{% if m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

ALL = {
    "Hermes": HERMES,
    "opens a thought": OPENS_THOUGHT,
    "XML": XML,
    "one bare call": ONE_BARE_CALL,
    "a list with ids": LIST_WITH_IDS,
    "named by its id": NAMED_BY_ID,
    "quote tokens": QUOTE_TOKENS,
    "Python": PYTHON,
    "drops calls": DROPS_CALLS,
    "no tools": NO_TOOLS,
    "channels": CHANNELS,
}
