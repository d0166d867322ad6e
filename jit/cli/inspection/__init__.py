"""What `bytewarp inspect` finds out about a kernel, and the page that shows it."""
