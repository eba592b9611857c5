"""`lora`: folds a PEFT adapter into its base."""
