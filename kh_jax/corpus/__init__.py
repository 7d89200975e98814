"""From records to a stored corpus."""
