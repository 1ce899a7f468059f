"""Asks a model one question, and streams its answer: chat.py MODEL.gguf QUESTION."""

import sys

import keepquant

model = keepquant.Model(sys.argv[1], context=4096)
for part in model.chat([{"role": "user", "content": sys.argv[2]}], limit=256, temperature=0):
    print(part.text, end="", flush=True, file=sys.stdout if part.kind == "content" else sys.stderr)
print()
