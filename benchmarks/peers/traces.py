"""Agent traces, generated: one long system prompt and list of tools for all, and reasoning in every turn.

Only their lengths matter to a benchmark, so the sentences are drawn at random from a corpus.
"""

import random

TOOLS = ("search", "read", "write")
REQUESTS, CALLS_A_REQUEST = 2, 2
SAMPLES_A_TRACE = REQUESTS * (CALLS_A_REQUEST + 1)


def agent_traces(sentences, count):
    rng = random.Random(0)

    def text(words):
        drawn = []
        while len(drawn) < words:
            drawn += rng.choice(sentences).split()
        return " ".join(drawn[:words])

    def reply(**fields):
        return {"role": "assistant", "reasoning_content": text(30), **fields}

    def request():
        yield {"role": "user", "content": text(15)}
        for _ in range(CALLS_A_REQUEST):
            call = {"name": rng.choice(TOOLS), "arguments": {"text": text(4)}}
            yield reply(tool_calls=[{"type": "function", "function": call}])
            yield {"role": "tool", "content": text(20)}
        yield reply(content=text(20))

    parameters = {"type": "object", "properties": {"text": {"type": "string"}}}
    tools = [
        {"type": "function", "function": {"name": name, "description": text(15), "parameters": parameters}}
        for name in TOOLS
    ]
    system = {"role": "system", "content": text(500)}
    for _ in range(count):
        yield {"messages": [system, *(message for _ in range(REQUESTS) for message in request())], "tools": tools}
