"""From a conversation as agents send it to one that a template takes.

No change depends on what comes later in the conversation, so each turn's prompt begins with the last one's.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from inference.text.chat import Call, Chat, Json, Message
from inference.text.manners import Manners
from inference.text.speech import hermes
from inference.text.speech.harmony import Harmony
from inference.text.speech.mistral import Mistral


def fit(chat: Chat, manners: Manners) -> tuple[list[Json], list[Json] | None]:
    """The template's `messages` and `tools`."""
    if chat.tools and manners.writes_calls and not manners.system_with_calls:
        manners = replace(manners, first_system=False, later_system=False)
    messages = list(_exchanges(chat.messages, manners))
    leading = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    system = [message.content for message in messages[:leading]]
    if chat.tools and not manners.lists_tools:
        system = ["\n\n".join([*system, hermes.describe(chat.tools)])]
    if not manners.later_system:
        system = ["\n\n".join(system)] if system else []
        messages = [replace(m, role="user") if m.role == "system" else m for m in messages]
    rest = messages[leading:]
    if system and not manners.first_system and rest and rest[0].role == "user":
        system, rest[0] = [], _joined(Message("user", system[0]), rest[0])
    turns = [Message("system" if manners.first_system else "user", text) for text in system]
    for message in rest:
        roles = (turns[-1].role if turns else "", message.role)
        if manners.must_alternate and roles in (("user", "user"), ("assistant", "assistant")):
            turns[-1] = _joined(turns[-1], message)
        elif manners.must_alternate and roles == ("tool", "user"):  # joined, the user's words would be the tool's
            turns += [Message("assistant", "Noted."), message]
        else:
            turns.append(message)

    functions = ({"name": t.name, "description": t.description, "parameters": t.parameters} for t in chat.tools)
    tools = [{"type": "function", "function": function} for function in functions] if manners.lists_tools else None
    return [_as_json(turn, manners) for turn in turns], tools or None


def _exchanges(messages: Sequence[Message], manners: Manners) -> Iterator[Message]:
    """Each turn with calls is followed by their results, in the same order."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        results = [message] if message.role == "tool" else []
        while (message.calls or results) and index < len(messages) and messages[index].role == "tool":
            results, index = [*results, messages[index]], index + 1
        calls, answers, orphans = _matched(message.calls, results, manners, index)
        if not manners.writes_calls:
            text = "\n".join(filter(None, [message.content, *map(hermes.write_call, calls)]))
            message, calls, orphans = replace(message, content=text, calls=()), [], [*answers.values(), *orphans]
        if not calls and message.role != "tool":
            yield message
        for group in ([calls] if manners.parallel_calls else [[call] for call in calls]) if calls else ():
            yield replace(message, calls=tuple(group), content=message.content if manners.text_beside_calls else "")
            yield from (answers[call.id] for call in group if call.id in answers)
            message = Message("assistant", "")
        if orphans:  # a client that trims its history can drop a call and keep its result
            yield Message("user", hermes.write_results(orphans))


def _matched(
    calls: Sequence[Call], results: Sequence[Message], manners: Manners, place: int
) -> tuple[list[Call], dict[str, Message], list[Message]]:
    """The calls with sound ids, their results by id, and the results that answer none."""
    found: dict[int, Message] = {}
    left = list(results)
    for key in (lambda i, name: i, lambda i, name: name, lambda i, name: "in order"):
        for number, call in enumerate(calls):
            wanted = key(call.id, call.name)
            result = next((r for r in left if wanted and key(r.call_id, r.tool_name) == wanted), None)
            if result and number not in found:
                found[number] = result
                left.remove(result)
    named: list[Call] = []
    for number, call in enumerate(calls):
        own = call.id and all(call.id != other.id for other in named)
        if not own or (isinstance(manners.calls, Mistral) and not (len(call.id) == 9 and call.id.isalnum())):
            call = replace(call, id=hashlib.sha256(f"{place} {number}".encode()).hexdigest()[:9])
        named.append(call)
    answers = {named[n].id: replace(found[n], call_id=named[n].id, tool_name=named[n].name) for n in sorted(found)}
    return named, answers, left


def _joined(first: Message, second: Message) -> Message:
    content = "\n\n".join(filter(None, [first.content, second.content]))
    return replace(first, content=content, calls=first.calls + second.calls)


def _as_json(message: Message, manners: Manners) -> Json:
    turn: Json = {"role": message.role, "content": message.content}
    if message.calls:
        functions = ((call.id, {"name": call.name, "arguments": call.arguments}) for call in message.calls)
        turn["tool_calls"] = [{"id": i, "type": "function", "function": function} for i, function in functions]
    if message.role == "tool":
        turn |= {"tool_call_id": message.call_id, "name": message.tool_name}
    if message.reasoning and not isinstance(manners.calls, Harmony):
        turn |= {"reasoning_content": message.reasoning, "reasoning": message.reasoning}
    elif message.reasoning and not (message.calls and message.content):  # its template refuses all three together
        turn["thinking"] = message.reasoning
    return turn
