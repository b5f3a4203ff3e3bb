"""Which slides there are, and what the label table says of them."""
