"""The HTTP API.

A request passes `guards/`, is read by `parsing/`, is started by `answering/` and is answered through `sending/`. Each
folder in `protocols/` translates one wire format to and from those shared parts. `app.py` puts it all together.
"""
