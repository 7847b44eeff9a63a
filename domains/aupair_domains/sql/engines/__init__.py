"""The databases that queries run on, each read-only and within limits."""
