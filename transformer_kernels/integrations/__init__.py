"""Ways into models that were not written for this library."""
