"""Pure functions from structured records to the ranks at fault, and last of all to text."""
