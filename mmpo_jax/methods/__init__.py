"""Methods in which the model is frozen and a bank learns."""
