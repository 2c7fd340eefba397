"""HTTP: the client dialects and the web page, over one internal request and event type."""
