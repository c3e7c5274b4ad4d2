"""Replies as models write them, each with its text and its tool calls."""

HERMES = '<tool_call>\n{"name": "now", "arguments": {"zone": "é"}}\n</tool_call>'
LLAMA = '{"name": "now", "parameters": {"zone": "é"}}'
CALL = ("now", '{"zone": "é"}')
REPLIES = [
    (HERMES, "", [CALL]),
    (f"Let me look.\n{HERMES}\n{HERMES}\n", "Let me look.", [CALL, CALL]),
    (HERMES.removesuffix("\n</tool_call>"), "", [CALL]),
    (LLAMA, "", [CALL]),
    (f"<tool_call>[{LLAMA}, {LLAMA}]", "", [CALL, CALL]),
    (f" {LLAMA}; {LLAMA}", "", [CALL, CALL]),
    *(
        (text, text, [])
        for text in ("a < b <tool \n", '{"name": "Ann"}', '{"name": []}', "<tool_call>{oops", f"Try {LLAMA}")
    ),
]
