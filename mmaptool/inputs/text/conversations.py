"""Reading a conversation from one row's cells, in the forms of OpenAI, TRL and ShareGPT."""

from __future__ import annotations

import ast
import contextlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mmaptool.errors import InputError
from mmaptool.inputs.text.templates import Message, Variables
from mmaptool.shell import quoted

MAX_MESSAGES = 1000  # each of the assistant's has the whole conversation rendered twice more
SHAPES = (("messages",), ("conversations",), ("prompt", "completion"))  # the sets of columns that can hold one
SKIP = "mend it, or leave out such conversations with --skip-bad"

_VARIABLE = "chat_template_kwargs."  # TRL's record of variables for the template is read as a column for each
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_ROLES = ("system", "user", "assistant", "tool")
_START_OF_PYTHON_RECORDS = re.compile(r"\[\{'\w+': ")


class Conversation(NamedTuple):
    """A conversation is what a chat template is given, with the numbers of the messages that are trained on."""

    messages: list[Message]
    variables: Variables
    trained: list[int]


def is_optional_column(name: str) -> bool:
    """Return whether a column adds to a conversation of any shape."""
    return name in ("system", "tools") or name.startswith(_VARIABLE)


def is_conversation_column(name: str) -> bool:
    return is_optional_column(name) or any(name in shape for shape in SHAPES)


def read_conversation(cells: Mapping[str, str]) -> Conversation:
    """Return the conversation in one row's cells, refusing one that cannot be trained on."""
    if "prompt" in cells:
        prompt, rest = _turns(cells["prompt"], "user"), _turns(cells["completion"], "assistant")
    else:
        name = "messages" if "messages" in cells else "conversations"
        prompt, rest = [], _parse_list(name, cells[name] or "[]")
    return _conversation(_messages([*prompt, *rest]), len(rest), cells)


def read_alternatives(fields: Mapping[str, Sequence[str]], cells: Mapping[str, str]) -> list[Conversation]:
    """Return a conversation for each of a row's named fields, such as `chosen` and `rejected`.

    A field has one cell with a whole conversation, or two with a prompt and a completion. As in TRL, the messages that
    all the whole conversations start with are their prompt. `cells` has the optional columns.
    """
    read = [_prompt_and_rest(name, own) for name, own in fields.items()]
    shared = _count_shared([rest for prompt, rest in read if not prompt])
    return [
        _conversation([*prompt, *rest], len(rest) if prompt else len(rest) - shared, cells) for prompt, rest in read
    ]


def _prompt_and_rest(name: str, cells: Sequence[str]) -> tuple[list[Message], list[Message]]:
    """Return the messages of a named field's prompt, and those that follow. A whole conversation has no prompt."""
    if len(cells) == 2:
        prompt = _turns(cells[0], "user")
        messages = _messages([*prompt, *_turns(cells[1], "assistant")])
        prompt, rest = messages[: len(prompt)], messages[len(prompt) :]
        # Many datasets, such as UltraFeedback, have a column for the prompt and yet repeat it in each conversation.
        repeats_prompt = rest[0]["role"] != "assistant" and all(
            _trimmed(each) in map(_trimmed, rest) for each in prompt
        )
        return [] if repeats_prompt else prompt, rest
    value = _json_or_text(cells[0])
    messages = _messages(value) if isinstance(value, list) else []
    if not any(message["role"] == "user" for message in messages):
        both = quoted("--field", f"{name}=PROMPT,COMPLETION:tokens")
        raise InputError(
            f"{name} is not a conversation with a message from the user: {cells[0][:40]!r}",
            f"if the prompt has its own column, give {both}; or {SKIP}",
        )
    return [], messages


def _trimmed(message: Message) -> Message:
    content = message.get("content")
    return {**message, "content": content.strip()} if isinstance(content, str) else message


def _count_shared(conversations: Sequence[Sequence[Message]]) -> int:
    """Return how many messages two or more conversations all start with. The last of each is never counted."""
    if len(conversations) < 2:
        return 0
    places = zip(*(messages[:-1] for messages in conversations), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda each: each.count(each[0]) == len(each), places))


def _messages(given: Sequence[Any]) -> list[Message]:
    if len(given) > MAX_MESSAGES:
        raise InputError(f"the conversation has more than {MAX_MESSAGES:,} messages", SKIP)
    return [_message(number, message) for number, message in enumerate(given, 1)]


def _conversation(messages: list[Message], after_prompt: int, cells: Mapping[str, str]) -> Conversation:
    """Return a conversation in which the assistant's messages among the last `after_prompt` are trained on."""
    messages = _with_system(messages, cells.get("system"))
    answers = range(len(messages) - after_prompt, len(messages))
    trained = [n for n in answers if messages[n]["role"] == "assistant" and messages[n].get("weight") != 0]
    if not trained:
        roles = ", ".join(dict.fromkeys(messages[number]["role"] for number in answers)) or "none"
        cause = f"there is no message from the assistant to train on; the roles are {roles[:100]}"
        raise InputError(cause, SKIP)
    return Conversation(messages, _variables(cells), trained)


def _with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Put the text of a row's `system` column before its messages as the system prompt, unless it is there already."""
    if not system:
        return messages
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if messages[0].get("content") != system:
        raise InputError("the column system and the first message give two system prompts", "give --drop system")
    return messages


def _variables(cells: Mapping[str, str]) -> Variables:
    """Return the tools and any other variables that a row passes to the chat template, beside its messages."""
    tools = _parse_list("tools", cells["tools"]) if cells.get("tools") else []
    if "conversations" in cells:  # ShareGPT lists bare functions, which templates expect inside a tool.
        tools = [_as_tool(tool) if isinstance(tool, dict) and "function" not in tool else tool for tool in tools]
    given = {name.removeprefix(_VARIABLE): cell for name, cell in cells.items() if name.startswith(_VARIABLE) and cell}
    return {"tools": tools or None, **{name: _json_or_text(cell) for name, cell in given.items()}}


def _as_tool(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


def _json_or_text(cell: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    if _START_OF_PYTHON_RECORDS.match(cell):  # pandas writes a list as Python does, and numpy leaves out the commas.
        with contextlib.suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError):
            return ast.literal_eval(cell.replace("}\n {", "}, {"))
        if cell.startswith(("[{'role':", "[{'content':")):
            raise InputError(f"a cell starts like a list of messages, but cannot be read as one: {cell[:40]!r}", SKIP)
    return cell


def _turns(cell: str, role: str) -> list[Any]:
    """Return the messages in a prompt or a completion. Plain words are one message of `role`."""
    if not cell:
        raise InputError(f"the {'prompt' if role == 'user' else 'completion'} is missing or empty", SKIP)
    value = _json_or_text(cell) if cell.startswith("[") else None
    if isinstance(value, list) and value and all(map(_is_message, value)):
        return value
    return [{"role": role, "content": cell}]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def _parse_list(name: str, cell: str) -> list[Any]:
    """Return the list that a cell holds as JSON, or raise an error that names its column."""
    value = _json_or_text(cell)
    if not isinstance(value, list):
        raise InputError(f"{name} is not a list of records, or the JSON of one: {cell[:40]!r}", SKIP)
    return value


def _message(number: int, message: Any) -> Message:
    """Check one message, and return it with a `role`.

    Null keys are left out: Parquet gives each message the keys of all, and templates ask only whether one is there.
    """
    if isinstance(message, dict):
        message = {key: value for key, value in message.items() if value is not None or key == "content"}
        if "role" not in message and "from" in message:
            message = _from_sharegpt(number, message)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f"message {number} has no role", 'each needs the form {"role": "user", "content": "..."}')
    if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
        raise InputError(f"message {number} has no text as its content", SKIP)
    return message


def _from_sharegpt(number: int, message: Message) -> Message:
    """Return a message of ShareGPT's, which has `from` and `value`, as templates expect it."""
    speaker, value = str(message["from"]), message.get("value")
    role = _SHAREGPT_ROLES.get(speaker, speaker)
    if role not in _ROLES:
        raise InputError(f"message {number} is from {speaker[:40]!r}, which is none of ShareGPT's speakers", SKIP)
    converted = {"role": role, "content": value}
    if "weight" in message:
        converted["weight"] = message["weight"]
    if speaker != "function_call":
        return converted
    called = _json_or_text(value) if isinstance(value, str) else value
    functions = called if isinstance(called, list) else [called]
    if not all(isinstance(function, dict) and "name" in function for function in functions):
        raise InputError(f"message {number} is a function_call, but not the JSON of a name and arguments", SKIP)
    return {**converted, "content": "", "tool_calls": list(map(_as_tool, functions))}
