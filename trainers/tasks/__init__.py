"""What the loop is given for each kind of data."""
