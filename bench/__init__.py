"""The benchmark, which `scripts/bench` runs. `docs/performance.md` has its figures.

Begin with `__main__.py`. Each `--part` has a module: `node`, `owners`, `orders` and `fleet`.
`subjects` starts the plugins that are measured, of which `floor` is one. `cluster` gives the last
two parts a real API server.
"""
