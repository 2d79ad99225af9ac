"""A tokenizer's chat template: the text of a conversation, and where in it the assistant speaks.

Nothing in a template says where a turn lies. So each of the assistant's turns is rendered again as a marker, and what
surrounds the marker must be what surrounds the real turn. Where it is not, that is an error.

A turn is what TRL trains on: all that follows the prompt for generation, up to where the next message begins.
"""

from __future__ import annotations

import datetime
import functools
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, cast

from mmaptool.errors import InputError, UsageError, require
from mmaptool.inputs.text.model_files import CONFIG_NAME, ModelFiles
from mmaptool.inputs.text.outlines import Outline, slot
from mmaptool.inputs.text.tokenizer import Tokenizer
from mmaptool.store.checksum import checksum_bytes

Message = dict[str, Any]
Variables = Mapping[str, Any]  # what a template is given besides the messages, such as `tools`

_MARKER = "Xq7mmaptool7qX"  # letters and digits, which no filter of a template escapes or trims
_MARKED: Message = {"role": "assistant", "content": _MARKER}
_CLOSING_LENGTH = 200  # characters, more than any template puts after a turn
_PLAIN_ROLES = frozenset(("system", "user", "assistant"))
_NO_VARIABLES: Variables = {"tools": None}
_OUTLINES_KEPT = 256
_QUESTION: Message = {"role": "user", "content": "Hello"}
# transformers' own tags, which mark turns for it in a few templates, and not always with their end tokens.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_OWN_TEMPLATE = "put a template in chat_template.jinja, in a folder with the tokenizer's files, and give that folder"
_OWN_TEMPLATE_OR_SKIP = f"{_OWN_TEMPLATE}; or leave out such conversations with --skip-bad"


class ChatTemplate:
    """A ChatTemplate renders as transformers does.

    The template is someone else's code, so it runs in jinja2's sandbox.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        """Compile a tokenizer's template, and learn from trial conversations how it opens and closes a turn."""
        sandbox = require("jinja2.sandbox", extra="text", purpose="--chat")
        self._name = f"the chat template of {tokenizer.name}"
        configuration = {**tokenizer.files.settings("special_tokens_map.json"), **tokenizer.files.settings(CONFIG_NAME)}
        self._tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in configuration.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        sources = _find_sources(tokenizer.files, configuration)
        self.checksum = checksum_bytes(json.dumps([sources, self._tokens], sort_keys=True).encode())
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        try:
            self._compiled = {name: environment.from_string(_untagged(source)) for name, source in sources.items()}
            for template in self._compiled.values():
                template.globals = dict(template.globals)  # Each render copies them, which is slow for a ChainMap.
            self._wants_parts = False
            self._wants_parts = not self._shows_plain_text()
            asked, prompted = self._render([_QUESTION], {}), self._render([_QUESTION], {}, prompt=True)
            answered, continued = (self._render([_QUESTION, _MARKED, *more], {}) for more in ([], [_QUESTION]))
        except Exception as error:  # jinja2's own, or any of Python's
            raise UsageError(f"{self._name} cannot be used: {error}", _OWN_TEMPLATE) from error
        self._prompts = prompted != asked
        # This is what opens every turn of the assistant's, whether it is asked for, the last, or an earlier one.
        question_end = len(_shared_start(asked, prompted))
        self._header = _shared_start(prompted, answered, continued)[question_end:]
        self._learn_closing(tokenizer.added_tokens(), answered, continued)
        self._outline_for = functools.lru_cache(_OUTLINES_KEPT)(self._learn_outline)

    def _shows_plain_text(self) -> bool:
        """Return whether content may be a string. A template for images too may want a list of parts in its place."""
        try:
            return _MARKER in self._render([_QUESTION, _MARKED], {})
        except InputError:
            return False

    def _learn_closing(self, added_tokens: Sequence[str], answered: str, continued: str) -> None:
        """Learn which tokens the chat template ends an assistant's turn with, so that the loss mask can include them.

        `answered` and `continued` are trial conversations with a marker as the assistant's words, in the last turn and
        in an earlier one. The ending is a special token, then any more of those that close the last turn, and line
        ends. A template that puts nothing after the last turn has the model stop by opening the next speaker's, with
        just that token.
        """
        added = _any_of(token for token in added_tokens if token.strip())
        self._added = re.compile(added)
        after_last, after_earlier = answered.partition(_MARKER)[2], continued.partition(_MARKER)[2]
        is_only_tokens = not self._added.sub("", after_last).strip()
        closers = _any_of(self._added.findall(after_last) if is_only_tokens else [])
        line_ends = r"\n*" if after_last else ""
        self._closing = re.compile(rf"\s*({added})(?:\s*({closers}))*{line_ends}")
        closing = self._closing.match(after_earlier)
        if answered.count(_MARKER) != 1 or not closing:
            raise UsageError(
                f"{self._name} does not give the assistant's words once and then a special token, "
                "so mmaptool cannot tell where a turn ends",
                _OWN_TEMPLATE,
            )
        self.end_token: str = closing[2] or closing[1]

    def render(
        self, messages: Sequence[Message], variables: Variables, wanted: Sequence[int]
    ) -> tuple[str, list[tuple[int, int]]]:
        """Return a conversation's text, and the start and stop in it of the assistant's messages that are `wanted`.

        Those ranges become the mask of the tokens that are trained on.
        """
        text = self._render(messages, variables)
        turns = self._turns_by_outline(text, messages, wanted) if variables == _NO_VARIABLES else None
        return text, turns or self._find_turns(text, messages, variables, wanted)

    def _turns_by_outline(
        self, text: str, messages: Sequence[Message], wanted: Sequence[int]
    ) -> list[tuple[int, int]] | None:
        """Return the turns of a plain conversation whose text is the usual outline with its words, and otherwise None.

        It saves rendering the conversation twice more for each turn.
        """
        roles, words = tuple([each["role"] for each in messages]), [each.get("content") for each in messages]
        is_plain = set(map(len, messages)) == {2} and set(map(type, words)) == {str} and _PLAIN_ROLES.issuperset(roles)
        known = self._outline_for(roles, tuple(wanted)) if is_plain else None
        edges = known and known[0].edges(text, cast(list[str], words))
        if not known or not edges:
            return None
        turns, stop = [], 0
        for number, lead in zip(wanted, known[1], strict=True):
            earliest, start = stop, edges[2 * number] - lead
            closing = self._closing.match(text, edges[2 * number + 1])
            stop = closing.end() if closing else edges[2 * number + 1]
            if not (earliest <= start < stop and (closing or stop == len(text))):
                return None
            turns.append((start, stop))
        return turns

    def _learn_outline(self, roles: Sequence[str], wanted: Sequence[int]) -> tuple[Outline, list[int]] | None:
        """Return the outline of conversations with these roles, and how far before its words each wanted turn starts.

        Return None if there is none, or if where a turn starts could depend on the words.
        """
        words = list(map(slot, range(len(roles))))
        messages = [{"role": role, "content": own} for role, own in zip(roles, words, strict=True)]
        try:
            text = self._render(messages, _NO_VARIABLES)
            turns = self._find_turns(text, messages, _NO_VARIABLES, wanted)
            prompts = [
                self._render(messages[:number], _NO_VARIABLES, prompt=True) for number in wanted if self._prompts
            ]
        except InputError:
            return None
        outline = Outline.of(text, len(roles))
        if not outline or not all(map(text.startswith, prompts)):
            return None
        leads = {number: text.index(words[number]) - start for number, (start, _) in zip(wanted, turns, strict=True)}
        is_fixed = all(0 <= lead <= len(outline.between[number]) for number, lead in leads.items())
        return (outline, list(leads.values())) if is_fixed else None

    def _find_turns(
        self, text: str, messages: Sequence[Message], variables: Variables, wanted: Sequence[int]
    ) -> list[tuple[int, int]]:
        """Return where each wanted message lies in the rendered `text` of any conversation, or raise."""
        turns: list[tuple[int, int]] = []
        for number in wanted:
            turn = self._find_turn(text, messages, variables, number, turns[-1][1] if turns else 0)
            if turn is None:
                raise InputError(
                    f"there is no loss mask, since it is unclear where {self._name} puts message {number + 1}",
                    _OWN_TEMPLATE_OR_SKIP,
                )
            if not all(name in text[slice(*turn)] for name in _called_names(messages[number])):
                cause = f"{self._name} leaves out a tool call of message {number + 1}"
                raise InputError(cause, _OWN_TEMPLATE_OR_SKIP)
            turns.append(turn)
        return turns

    def _find_turn(
        self, text: str, messages: Sequence[Message], variables: Variables, number: int, earliest: int
    ) -> tuple[int, int] | None:
        """Return where an assistant's message lies in the rendered `text`, at `earliest` or later, for the loss mask.

        A template does not say. So the conversation is rendered again with a marker for that message, and what
        surrounds the marker is looked for in the text. Return None if it is not found.
        """
        latest = len(text)
        if number + 1 < len(messages) and messages[number + 1]["role"] == "tool":
            # Some templates put a tool's answer inside the turn that called it, and leave it out with the call.
            answer = self._around(messages, variables, number + 1, {**messages[number + 1], "content": _MARKER})
            latest = len(answer[0]) if answer else latest
        for find_surroundings in (self._around_words, self._around_call):
            around = find_surroundings(messages, variables, number)
            if around is None:
                continue
            start = self._find_start(text, messages[:number], variables, around[0], earliest)
            stop = self._find_stop(text, around[1])
            if start is not None and stop is not None and earliest <= start < stop <= latest:
                return start, stop
        return None

    def _around_words(self, messages: Sequence[Message], variables: Variables, number: int) -> tuple[str, str] | None:
        """Return the text before and after a message, when a marker takes the place of all of it."""
        return self._around(messages, variables, number, _MARKED)

    def _around_call(self, messages: Sequence[Message], variables: Variables, number: int) -> tuple[str, str] | None:
        """Return the rendered text before and after a tool call, which shows where the call lies, or None.

        It serves a template that cannot render a tool's answer without the call.

        The start shows once all up to the user's next message is a marker. The end is the first closing token after a
        marker in the call's arguments, and that token is the last of a text that ends with the call.
        """
        marked = _with_marked_arguments(messages[number])
        around_arguments = marked and self._around(messages, variables, number, marked)
        later = itertools.dropwhile(lambda message: message["role"] != "user", messages[number:])
        around_turn = self._around_words([*messages[: number + 1], *later], variables, number)
        if not around_arguments or not around_turn:
            return None
        after = around_arguments[1]
        last = self._added.findall(self._render(messages[: number + 1], variables)[-_CLOSING_LENGTH:])
        return (around_turn[0], after[after.index(last[-1]) :]) if last and last[-1] in after else None

    def _around(
        self, messages: Sequence[Message], variables: Variables, number: int, marked: Message
    ) -> tuple[str, str] | None:
        """Render a conversation with `marked`, which holds a marker, in place of one message, to see where that lies.

        Return the text before and after the marker, or None if that fails.
        """
        with suppress(InputError):
            before, *rest = self._render([*messages[:number], marked, *messages[number + 1 :]], variables).split(
                _MARKER
            )
            if len(rest) == 1:
                return before, rest[0]
        return None

    def _find_start(
        self, text: str, earlier: Sequence[Message], variables: Variables, before: str, earliest: int
    ) -> int | None:
        """Return where an assistant's turn starts in the rendered `text`, which is where training on it begins.

        That is after the generation prompt for the `earlier` messages, or else after the turn's header, or else after
        `before`, the text that preceded a marker in its place. Return None if the text starts with none of them.
        """
        leads = []
        if self._prompts and earlier:
            with suppress(InputError):
                leads.append(self._render(earlier, variables, prompt=True))
        header_start = before.rfind(self._header, earliest)
        if self._header and header_start >= 0:
            leads.append(before[: header_start + len(self._header)])
        return next((len(lead) for lead in (*leads, before) if text.startswith(lead)), None)

    def _find_stop(self, text: str, after: str) -> int | None:
        """Return where an assistant's turn stops in the rendered `text`, with its end token, which is trained on too.

        `after` is what followed a marker in the place of its words. Return None if the real text ends otherwise.
        """
        if not after:
            return len(text)
        closing = self._closing.match(after)
        if not closing or not text.endswith(after[closing.start(1) :]):
            return None
        return len(text) - len(after) + closing.end()

    def _render(self, messages: Sequence[Message], variables: Variables, *, prompt: bool = False) -> str:
        """Return the text of some messages. With `prompt`, it ends in what asks the assistant to speak."""
        template = self._compiled["tool_use" if variables.get("tools") and "tool_use" in self._compiled else "default"]
        if self._wants_parts:
            messages = list(map(_in_parts, messages))
        values = {**self._tokens, "tools": None, "documents": None, **variables}
        try:
            return str(template.render(values, messages=messages, add_generation_prompt=prompt))
        except Exception as error:  # a template can raise anything that Python can
            hint = "mend the conversation, or leave out such conversations with --skip-bad"
            raise InputError(f"{self._name} fails: {str(error)[:300]}", hint) from error


def _shared_start(*texts: str) -> str:
    """Return the longest text that all of these start with."""
    same = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in same)


def _any_of(tokens: Iterable[str]) -> str:
    """Return a pattern that matches the longest of these tokens, or that never matches if there are none."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def _in_parts(message: Message) -> Message:
    """Return a message whose plain text has become the one part of its content."""
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _functions(message: Message) -> list[Any]:
    """Return the name and arguments of each tool call in a message, which most calls hold under `function`."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        return []
    return [call.get("function", call) for call in calls]


def _called_names(message: Message) -> list[str]:
    names = (function.get("name") for function in _functions(message) if isinstance(function, dict))
    return [name for name in names if isinstance(name, str)]


def _with_marked_arguments(message: Message) -> Message | None:
    """Return a message whose last tool call has a marker for its arguments, or None if it has no such call.

    Rendering it shows where the template puts the call.
    """
    functions = _functions(message)
    if not functions or not isinstance(functions[-1], dict):
        return None
    *others, last = message["tool_calls"]
    function = {**functions[-1], "arguments": {_MARKER: 0}}
    return {**message, "tool_calls": [*others, {**last, "function": function} if "function" in last else function]}


def _find_sources(files: ModelFiles, configuration: dict[str, Any]) -> dict[str, str]:
    """Return a tokenizer's templates by name: "default", and perhaps "tool_use" for conversations with tools."""
    own = files.text("chat_template.jinja")
    found = own or configuration.get("chat_template") or files.settings("chat_template.json").get("chat_template")
    listed: list[Any] = found if isinstance(found, list) else [{"name": "default", "template": found}]
    sources = {each["name"]: each["template"] for each in listed}
    if not isinstance(sources.get("default"), str):
        raise UsageError(f"{files.name} has no chat template", f"use that of an instruction model, or {_OWN_TEMPLATE}")
    for_tools = own and files.text("additional_chat_templates/tool_use.jinja")
    if for_tools:
        sources["tool_use"] = for_tools
    return sources


def _untagged(source: str) -> str:
    """Replace transformers' own `generation` tags, which jinja2 does not know, with blocks that always render."""
    return _GENERATION.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Stand in for jinja2's `tojson`, which escapes for HTML and sorts the keys, as transformers' does not."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(reason: str) -> NoReturn:
    """Serve as `raise_exception`, by which a template refuses a conversation."""
    raise ValueError(reason)
