"""`--to solo`: a run that Unity's own tools read."""
