"""What a paid run needs: caps, retries, the journal, threads and progress."""
