"""The one HTTP path and the one WebSocket loop."""
