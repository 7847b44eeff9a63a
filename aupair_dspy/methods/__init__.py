"""The two ways to spend a budget. Each can `advance` again when a cap is raised, and keeps what it has measured."""
