"""Reads the files that people write: our configuration, Helm values, and other tools' YAML.

Begin with `schema`, which turns a file into the `Config` of `core/selection/`. Its steps are:

1. `document` reads the file, and parses it within limits of size and depth.
2. `wrappers` finds the configuration, if that is inside a ConfigMap or another manifest.
3. `walker` visits the YAML nodes and gathers the mistakes, while `scalars` parses each value.
4. `conflicts` finds the settings that are valid alone, but cannot go together.

`chart` adds the Helm chart's own checks, for `validate`. Mistakes are raised as the `ConfigError`
of `errors`.
"""
