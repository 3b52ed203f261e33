"""How each kind of column follows a change of the frame or of its objects."""
