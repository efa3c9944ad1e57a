"""`browse`: a full-screen client of the session."""
