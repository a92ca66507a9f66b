"""Jinja that stands before an exported template, so that any program gets the prompts that were trained.

It does to messages what `BoundTemplate.fitting` does to a sample's turns. A test holds the two equal. Servers
written in Rust and JavaScript run it too, so it keeps to the plainest Jinja: no macros, no `dict()`, few methods.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardtune.data.dialogue.render.bound_template import BoundTemplate
from shardtune.data.dialogue.render.tags import TOOLS_HEADING

_START = "{#- Added by shardtune, to give the prompts that this model was trained on. #}\n"
_END = "{#- The model's own template follows. #}\n"
_PREAMBLE = re.compile(f"{re.escape(_START)}(.*?){re.escape(_END)}", re.DOTALL)
_DEFAULT = re.compile(r"\{%- set (\w+) = \1 \| default\((.*?)\) %\}")

_FITTING = r"""
{%- set fit = namespace(system=[], turns=[], tools=[], messages=[], takes_results=false) %}
{%- for message in messages %}
  {%- set content = message.content or '' %}
  {%- set turn = namespace(
    role='system' if message.role == 'developer' else message.role,
    parts=[{'type': 'text', 'text': content}] if content is string else content,
    reasoning=message.reasoning_content or message.thinking or message.reasoning or '', calls=[],
    name=message.name or '', call_id=message.tool_call_id or '') %}
  {%- set text = turn.parts | map(attribute='text') | join %}
  {%- set calls = message.tool_calls or [] %}
  {%- set has_media = turn.parts | rejectattr('type', 'equalto', 'text') | list %}
  {%- if turn.role == 'system' and not fit.turns %}
    {%- set fit.system = fit.system + ([text] if text and text not in fit.system else []) %}
  {%- elif text.strip() or calls or has_media or turn.role == 'tool' or loop.last %}
    {%- if turn.role == 'assistant' and takes.thoughts_apart and text.lstrip().startswith('<think>') %}
      {%- set pieces = text.lstrip()[7:].split('</think>', 1) %}
      {%- if pieces | length > 1 %}
        {%- set turn.reasoning = pieces[0].strip() %}
        {%- set turn.parts = [{'type': 'text', 'text': pieces[1].lstrip('\n')}] %}
      {%- endif %}
    {%- endif %}
    {%- if turn.role == 'tool' %}
      {%- if text.lstrip().startswith('<tool_response>') and text.rstrip().endswith('</tool_response>') %}
        {%- set turn.parts = [{'type': 'text', 'text': text.strip()[15:-16].strip()}] %}
      {%- endif %}
      {%- if not fit.takes_results %}
        {%- set turn.role = 'user' %}
        {%- set turn.parts = [{'type': 'text', 'text': '<tool_response>\n'}] + turn.parts
          + [{'type': 'text', 'text': '\n</tool_response>'}] %}
      {%- endif %}
    {%- else %}
      {%- set fit.takes_results = calls and takes.calls %}
      {%- if turn.role == 'system' and not takes.later_system %}
        {%- set turn.role = 'user' %}
      {%- endif %}
    {%- endif %}
    {%- for call in calls %}
      {%- set function = call.function or call %}
      {%- set arguments = function.arguments or {} %}
      {%- set written = arguments if arguments is string else arguments | tojson %}
      {%- if takes.calls %}
        {%- set turn.calls = turn.calls + [{'id': call.id or '', 'type': 'function', 'function': {
          'name': function.name, 'arguments': written if takes.arguments_as_text else arguments}}] %}
      {%- else %}
        {%- set turn.parts = turn.parts + [{'type': 'text', 'text': ('\n' if text or not loop.first else '')
          + '<tool_call>\n{"name": ' + function.name | tojson + ', "arguments": ' + written + '}\n</tool_call>'}] %}
      {%- endif %}
    {%- endfor %}
    {%- if fit.turns and fit.turns[-1].role == turn.role and turn.role != 'tool' %}
      {%- set run = fit.turns[-1] %}
      {%- set both_speak = (has_media or turn.parts | map(attribute='text') | join)
        and (run.parts | map(attribute='text') | join or run.parts | rejectattr('type', 'equalto', 'text') | list) %}
      {%- set run.parts = run.parts + [{'type': 'text', 'text': '\n' if both_speak else ''}] + turn.parts %}
      {%- set run.calls = run.calls + turn.calls %}
    {%- else %}
      {%- set fit.turns = fit.turns + [turn] %}
    {%- endif %}
  {%- endif %}
{%- endfor %}
{%- for tool in tools or [] %}
  {%- set whole = tool if tool.function else {'type': 'function', 'function': tool} %}
  {%- set fit.tools = fit.tools + [whole if takes.tools else whole | tojson] %}
{%- endfor %}
{%- if fit.tools and not takes.tools %}
  {%- set fit.system = fit.system + [takes.tools_heading + '\n' + fit.tools | join('\n')] %}
{%- endif %}
{%- set tools = fit.tools if fit.tools and takes.tools else none %}
{%- if (
  fit.turns[0].role == 'assistant' and not (takes.reply_first and (takes.system or not fit.system) and not tools)
  if fit.turns else tools or not (fit.system and takes.system_alone)) %}
  {%- set fit.turns = [namespace(role='user', parts=[{'type': 'text', 'text': takes.opening_turn}])] + fit.turns %}
{%- endif %}
{%- if fit.system and takes.system %}
  {%- set fit.turns = [namespace(role='system', parts=[{'type': 'text', 'text': fit.system | join('\n\n')}])]
    + fit.turns %}
{%- elif fit.system %}
  {%- set first = fit.turns[0] %}
  {%- set first.parts = [{'type': 'text', 'text': fit.system | join('\n\n') + '\n\n'}] + first.parts %}
{%- endif %}
{%- for turn in fit.turns %}
  {%- set text = turn.parts | map(attribute='text') | join %}
  {%- set content = turn.parts if turn.parts | rejectattr('type', 'equalto', 'text') | list
    else [{'type': 'text', 'text': text}] if takes.parts else text %}
  {%- set fit.messages = fit.messages + [
    {'role': turn.role, 'content': content, 'name': turn.name, 'tool_call_id': turn.call_id} if turn.role == 'tool'
    else {'role': turn.role, 'content': content, 'reasoning_content': turn.reasoning, 'thinking': turn.reasoning,
      'reasoning': turn.reasoning, 'tool_calls': turn.calls} if turn.reasoning and turn.calls
    else {'role': turn.role, 'content': content, 'reasoning_content': turn.reasoning, 'thinking': turn.reasoning,
      'reasoning': turn.reasoning} if turn.reasoning
    else {'role': turn.role, 'content': content, 'tool_calls': turn.calls} if turn.calls
    else {'role': turn.role, 'content': content}] %}
{%- endfor %}
{%- set messages = fit.messages %}
"""


class Preamble(NamedTuple):
    thinks: bool | None = None
    """The default of the template's thinking switch, if it is not the template's own."""
    fits: bool = False
    """Whether messages are fitted to what the template takes."""

    @classmethod
    def of(cls, source: str) -> "Preamble":
        text = "".join(_PREAMBLE.findall(source))
        default = _DEFAULT.match(text)
        return cls(default[2] == "true" if default else None, "namespace(" in text)

    def text(self, bound: BoundTemplate, switch: str | None, opening_turn: str) -> str:
        text = as_defaults({switch: self.thinks}) + "\n" if switch and self.thinks is not None else ""
        if self.fits:
            takes = bound.takes | {"opening_turn": opening_turn, "tools_heading": TOOLS_HEADING}
            values = "".join(f"\n  '{name}': {_literal(value)}," for name, value in takes.items())
            text += f"{{%- set takes = {{{values.rstrip(',')}}} %}}{_FITTING}"
        return _START + text + _END if text else ""


def without_preamble(source: str) -> str:
    return _PREAMBLE.sub("", source)


def as_defaults(variables: Mapping[str, Any]) -> str:
    return "".join(f"{{%- set {name} = {name} | default({_literal(value)}) %}}" for name, value in variables.items())


def defaults_in(source: str) -> set[str]:
    """The variables that `as_defaults` has set at the start of a template."""
    names, at = set(), 0
    while default := _DEFAULT.match(source, at):
        names.add(default[1])
        at = default.end()
    return names


def _literal(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else repr(value)
