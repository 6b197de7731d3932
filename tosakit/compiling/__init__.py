"""The work of each pass. `tosakit/pipeline.py` puts them in order."""
