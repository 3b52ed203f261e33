"""Formats that other programs write and read, and what their readers share."""
