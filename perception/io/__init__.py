"""Reading and writing files on a disk or in a bucket, and the limits on what is read."""
