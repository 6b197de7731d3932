"""Runs, saves and loads programs. Nothing here imports the compiler."""
