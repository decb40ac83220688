"""What a person should hear next, and what they answered."""
