"""HTTP, and nothing else: a plain WSGI app, and a front that serves it."""
