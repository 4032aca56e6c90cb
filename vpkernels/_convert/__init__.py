"""Running a model on uncertain values, in three steps.

intercept/ catches each torch call, rules/ translates it into a verb of Method, and one of methods/
carries that out. noise/ finds what is random.
"""
