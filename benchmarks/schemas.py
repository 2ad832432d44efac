"""`schemas.py URL` compares the tokens/s of 16 clients with and without a grammar, in alternating rounds."""

import json
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

CLIENTS = 16
TOKENS = 96
ROUNDS = 5


def person(client: int) -> dict[str, Any]:
    """Each client has a schema of its own."""
    fields = {"name": {"type": "string"}, "age": {"type": "integer"}, f"hobby_{client}": {"type": "string"}}
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def ask(kind: str, client: int) -> int:
    """Every answer is cut at TOKENS, so that all kinds run the same steps."""
    body: dict[str, Any] = {"messages": [{"role": "user", "content": f"Describe {20 + client} people."}]}
    body |= {"max_tokens": TOKENS, "seed": client, "stream": True, "stream_options": {"include_usage": True}}
    if kind == "plain":
        body["ignore_eos"] = True
    else:
        schema = {"type": "array", "items": person(client), "minItems": 20}
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    with urllib.request.urlopen(f"{sys.argv[1]}/v1/chat/completions", json.dumps(body).encode()) as reply:
        *_, last = (line for line in reply if line.startswith(b"data: {"))
    return json.loads(last[6:])["usage"]["completion_tokens"]


def rate(kind: str) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(ask, [kind] * CLIENTS, range(CLIENTS))) / (time.perf_counter() - began)


if __name__ == "__main__":
    rate("schema")  # the first grammar makes the worker read the vocabulary
    pairs = [(rate("plain"), rate("schema")) for _ in range(ROUNDS)]
    for plain, schema in pairs:
        print(f"{plain:.0f} tokens/s without, {schema:.0f} with: {schema / plain:.0%}")
    print(f"The median is {statistics.median(schema / plain for plain, schema in pairs):.0%}")
