"""Chat templates that behave as some real models' do."""

THINKING = r"""
{%- if tools %}
  {{- '<|im_start|>system\n<tools>' + (tools | tojson) + '</tools><|im_end|>\n' }}
{%- endif %}
{%- set state = namespace(last_question=-1) %}
{%- for m in messages %}
  {%- if m.role == 'user' %}{% set state.last_question = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\n' }}
  {%- if m.role == 'assistant' %}
    {%- set reasoning = m.reasoning_content or '' %}
    {%- if '</think>' in m.content %}
      {%- set reasoning = m.content.split('</think>')[0].split('<think>')[-1] %}
    {%- endif %}
    {%- if loop.index0 > state.last_question %}
      {{- '<think>' + reasoning + '</think>' }}
    {%- endif %}
    {{- m.content.split('</think>')[-1] }}
    {%- for call in m.tool_calls or [] %}
      {{- '<tool_call>' + (call.function | tojson) + '</tool_call>' }}
    {%- endfor %}
  {%- else %}
    {{- m.content }}
  {%- endif %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
  {%- if enable_thinking is false %}{{ '<think></think>' }}{% endif %}
{%- endif %}"""
"""Like Qwen3's: it knows tools, and drops the reasoning before the user's last message."""
