"""Tables, plots and the release report."""
