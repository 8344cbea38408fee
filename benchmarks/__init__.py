"""Each benchmark is run from the checkout as a module: python -m benchmarks.speculative.load"""
