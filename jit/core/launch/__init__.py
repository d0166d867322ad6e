"""Launching: the general path (`prepared`), and the plans that are traced from it and run natively (`plan`)."""
