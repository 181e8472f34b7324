"""How both backends divide an op's work among programs, from shapes and options alone. Imports no framework."""
