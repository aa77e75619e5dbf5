"""The built-in vendors. Nothing imports them by name: they arrive as entry points."""
