"""How commands are declared and run, and what several groups of them share."""
