"""A chat template that lays a conversation out as GLM-5.2's does. Its sentences to the model are our own.

It begins with the reasoning effort, which is High for `high` and Max for anything else. It keeps the roles
user, assistant, tool and system in their places, and drops any other. It empties the thinking of every turn
before the last user message, unless `clear_thinking` is false.

It uses only the Jinja that vLLM's Rust front end knows too.
"""

_MACROS = """
{% macro text_of(body) %}
  {% if body is string or body is not iterable or body is mapping %}{{ body }}
  {% else %}
    {% for part in body %}
      {% set medium = (part.type or "") | replace("_url", "") | replace("input_", "") %}
      {% if part is string %}{{ part }}
      {% elif part.type == "text" %}{{ part.text }}
      {% elif part.type in ("image", "image_url") %}<|begin_of_image|><|image|><|end_of_image|>
      {% elif medium in ("audio", "video") %}<reminder>You cannot read this {{ medium }}.</reminder>
      {% endif %}
    {% endfor %}
  {% endif %}
{% endmacro %}

{% macro signature(function) %}
  {{ "{" }}
  {% for key, value in function.items() if key not in ("strict", "defer_loading") %}
    {{ key | tojson }}: {{ value | tojson }}{{ ", " if not loop.last }}
  {% endfor %}
  {{ "}\\n" }}
{% endmacro %}
"""

_OPENING = """
{% set thinks = enable_thinking | default(true) %}
[gMASK]<sop>
{% if thinks %}<|system|>Reasoning Effort: {{ "High" if reasoning_effort == "high" else "Max" }}{% endif %}
{% if tools %}
  <|system|>{{ "\\n# Tools\\n\\n<tools>\\n" }}
  {% for tool in tools if not (tool.function or tool).defer_loading %}
    {{ signature(tool.function or tool) }}
  {% endfor %}
  </tools>{{ "\\n\\nWrite a call so:\\n" }}
  <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
{% endif %}
"""

_ASSISTANT = """
<|assistant|>
{% set said = text_of(message.content) %}
{% set thought = message.reasoning_content %}
{% if thought is not string %}
  {% set thought = said.split("</think>")[0].split("<think>")[-1] if "</think>" in said else "" %}
  {% set said = said.split("</think>")[-1] %}
{% endif %}
{% set is_kept = loop.index0 > latest.question or not clear_thinking | default(true) %}
<think>{{ thought if is_kept }}</think>{{ said.strip() }}
{% for call in message.tool_calls or [] %}
  <tool_call>{{ (call.function or call).name }}
  {% for key, value in (call.function or call).arguments.items() %}
    <arg_key>{{ key }}</arg_key><arg_value>{{ value if value is string else value | tojson }}</arg_value>
  {% endfor %}
  </tool_call>
{% endfor %}
"""

_TOOL = """
{% if loop.first or loop.previtem.role != "tool" %}<|observation|>{% endif %}
{% set first = message.content[0] if message.content and message.content is not string else {} %}
{% if first.type == "tool_reference" %}
  <tool_response><tools>{{ "\\n" }}
  {% for reference in message.content %}
    {% for tool in tools if (tool.function or tool).name == reference.name %}
      {{ signature(tool.function or tool) }}
    {% endfor %}
  {% endfor %}
  </tools></tool_response>
{% elif first.output is defined %}
  {% for result in message.content %}<tool_response>{{ result.output }}</tool_response>{% endfor %}
{% else %}
  <tool_response>{{ text_of(message.content) }}</tool_response>
{% endif %}
"""

_TURNS = """
{% set latest = namespace(question=-1) %}
{% for message in messages %}
  {% if message.role == "user" %}{% set latest.question = loop.index0 %}{% endif %}
{% endfor %}
{% for message in messages %}
  {% if message.role in ("user", "system") %}<|{{ message.role }}|>{{ text_of(message.content) }}
  {% elif message.role == "assistant" %}ASSISTANT
  {% elif message.role == "tool" %}TOOL
  {% endif %}
{% endfor %}
{% if add_generation_prompt %}<|assistant|><think>{{ "</think>" if not thinks }}{% endif %}
""".replace("ASSISTANT", _ASSISTANT).replace("TOOL", _TOOL)

# The line breaks and indents above are for the reader alone.
CHAT_TEMPLATE = "".join(line.strip() for line in (_MACROS + _OPENING + _TURNS).splitlines())
