"""The kernels that compute SHAP values for trees. Nothing imports them until a model is explained.

A *player* is what a Shapley value is computed for: usually one of the trees' columns. An *account*
collects the values of one or more players, such as all the one-hot columns of one category.
"""
