"""The models of the task `topn`, and the rating models that rank with one."""
