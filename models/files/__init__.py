"""Reading what someone else wrote: a checkpoint's folder and its tensors, and the files that a user names."""
