"""Moving a frame's pixels and labels together. A step decides a `Warp`; each kind has one rule for following it."""
