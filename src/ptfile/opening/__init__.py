"""Makes any input a `Checkpoint`, and finds what is damaged in it."""
