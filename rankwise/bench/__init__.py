"""`rankwise bench`: times the collectives through TensorFlow, and checks every result."""
