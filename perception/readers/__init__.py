"""The formats that gtpipe reads, each as a source of captures."""
