"""The subcommands of `python -m torch_sdpa_rocm`.

Each has `add_arguments`, `run`, which returns a report for JSON, and `describe`, which prints one
for people. A report with `"ok": false` makes the exit status 1.
"""
