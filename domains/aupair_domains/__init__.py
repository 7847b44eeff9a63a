"""The domains that come with AuPair: `code` and `sql`."""
