"""From a tree to files: the target, the plan, and the commit of what was written."""
