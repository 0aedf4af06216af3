"""What conditions do to the columns: the SCM's prediction, plus a hierarchical residual over conditions."""
