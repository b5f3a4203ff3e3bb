"""How the slides of a prediction folder change from week to week."""
