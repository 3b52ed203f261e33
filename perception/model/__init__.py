"""What ground truth is made of: element types, tensors, kinds of column, schemas and captures."""
