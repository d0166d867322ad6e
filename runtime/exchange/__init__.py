"""Arrays of other libraries, in and out."""
