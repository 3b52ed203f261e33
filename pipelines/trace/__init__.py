"""What a step is written against: the columns of one capture, as symbols, before any data is read."""
