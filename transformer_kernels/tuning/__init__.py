"""Measures a device, for the tables that `backends/tables.py` keeps."""
