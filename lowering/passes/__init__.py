"""From IR to equal IR: the rewrite driver, its rules, and legalization."""
