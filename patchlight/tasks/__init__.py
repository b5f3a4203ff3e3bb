"""What is predicted. Nothing outside this package asks which task it has."""
