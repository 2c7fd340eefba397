"""Requests in the shapes that apps send. From the second turn on they carry a tool's call and result."""

RULES = "You work in a user's project. Read before you write, keep answers short, and say what you changed. " * 3
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def codex(model, turn):
    def said(role, text, kind="input_text"):
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    later = [
        {
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": "Hm"}],
            "content": None,
            "encrypted_content": None,
        },
        said("assistant", "Looking.", "output_text"),
        {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
        {"type": "function_call", "name": "shell", "arguments": '{"command":["ls"]}', "call_id": "c1"},
        {"type": "custom_tool_call", "name": "apply_patch", "input": "*** Begin", "call_id": "c2"},
        {"type": "function_call_output", "call_id": "c1", "output": "a.py"},
        {"type": "custom_tool_call_output", "call_id": "c2", "output": [{"type": "input_text", "text": "Done"}]},
        said("developer", "Approvals are now off."),
    ]
    command = {"type": "object", "properties": {"command": {"type": "array", "items": {"type": "string"}}}}
    patch = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin"'}
    find = {"type": "function", "name": "find", "parameters": PATH}
    return {
        "model": model,
        "instructions": RULES,
        "input": [said("developer", "The sandbox is read-only."), said("user", "List the files."), *later * (turn > 1)],
        "tools": [
            {"type": "function", "name": "shell", "description": "Run it.", "strict": False, "parameters": command},
            {"type": "custom", "name": "apply_patch", "description": "Edit files.", "format": patch},
            {"type": "namespace", "name": "mcp__docs__", "description": "Manuals.", "tools": [find]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "019a",
    }


def claude_code(model, turn):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    call = {"type": "tool_use", "id": "toolu_1", "name": "Read", "input": {"path": "a.py"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True, "content": "No such file"}
    later = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": "s"}, call]},
        {"role": "user", "content": [result, text("Go on.")]},
        {"role": "system", "content": "The list of tasks is empty."},
    ]
    count = {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991}
    notes = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "string"}}
    schema = PATH | {"$schema": "https://json-schema.org/draft/2020-12/schema", "additionalProperties": False}
    schema["properties"] = PATH["properties"] | {"limit": count, "notes": notes}
    return {
        "model": model,
        "system": [text(f"x-anthropic-billing-header: cc_version=2.1.{turn}; cch={turn}a9;"), text(RULES)],
        "messages": [{"role": "user", "content": [text("Read a.py."), text("Second part.")]}, *later * (turn > 1)],
        "tools": [{"name": "Read", "description": "Read a file.", "input_schema": schema}],
        "metadata": {"user_id": "u"},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": []},
        "stream": True,
    }


def home_assistant(model, turn):
    call = {"function": {"name": "HassTurnOn", "arguments": {"name": "lamp"}}}
    later = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": '{"success": true}'}]
    properties = {"name": {"type": "string"}, "domain": {"type": "array", "items": {"type": "string"}}}
    parameters = {"type": "object", "required": [], "properties": properties}
    return {
        "model": model,
        "messages": [
            {"role": "system", "content": RULES},
            {"role": "user", "content": "Lamp on."},
            *later * (turn > 1),
        ],
        "tools": [{"type": "function", "function": {"name": "HassTurnOn", "parameters": parameters}}],
        "stream": True,
        "keep_alive": "-1s",
        "options": {"num_ctx": 8192},
        "think": False,
    }


def open_webui(model, turn):
    later = [
        {"role": "assistant", "content": "Hello!"},
        {"role": "user", "content": [{"type": "text", "text": "And?"}]},
    ]
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": "Hi"}, *later * (turn > 1)]
    return {
        "model": model,
        "messages": messages,
        "stream": True,
        "stream_options": {"include_usage": True},
        "chat_id": "c",
    }


def first_requests(model):
    apps = {"/v1/responses": codex, "/v1/messages": claude_code, "/api/chat": home_assistant}
    return {path: app(model, 1) for path, app in (apps | {"/v1/chat/completions": open_webui}).items()}
