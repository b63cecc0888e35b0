"""What users hand in: data, parameters and their constraints."""
