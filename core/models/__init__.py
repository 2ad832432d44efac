"""The models, each written once for every back end, and the configs that describe them."""
