"""The protocols in which clients ask for text. A new protocol is a folder here, and one line in `api/app.py`.

A protocol's routes do four things, as `responses/routes.py` shows:

1. Read the body into the protocol's own schema, with `parsing.body.read_request`.
2. Translate that into a `ChatRequest` or a `CompletionRequest`.
3. Start it with `Answerer.start`, which applies the limits and gives the running choices.
4. Write each choice's `Delta`s in the protocol's JSON, with the help of `sending/`.

Protocols do not import each other.
"""
