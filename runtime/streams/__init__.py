"""Queues of work, the events between them, and recorded graphs."""
