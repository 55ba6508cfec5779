"""The one HTTP path and the one WebSocket loop.

A prepared request goes straight to a requests adapter, which skips cookies, `.netrc` and redirects.
The pool never blocks, so a heartbeat never waits for a connection. A deadline shortens the socket's
timeout before each read, so it needs no thread. Only `adapter.py` knows the libraries' insides.
"""
