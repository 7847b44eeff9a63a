"""Repair of one file in a real project, judged by that project's own tests."""
