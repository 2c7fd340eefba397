"""Leases, plans and the ring. Given its transport and workers, and timed by the event loop alone."""
