"""The benchmarks: each compares bytewarp with its peers in one run. `python -m bench --help` shows the command."""
