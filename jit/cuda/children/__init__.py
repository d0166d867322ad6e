"""`install` puts this folder on PYTHONPATH, so that each child process runs its `sitecustomize`."""
