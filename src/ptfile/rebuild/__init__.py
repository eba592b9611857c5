"""Tables from the globals that a pickle names to our own constructors."""
