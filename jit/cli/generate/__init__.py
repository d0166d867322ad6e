"""Programs that write the project's generated files. `make generate` runs them."""
