"""What a user can do with a checkpoint. Each public call has a module of its own name."""
