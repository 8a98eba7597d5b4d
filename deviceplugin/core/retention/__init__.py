"""Retention: whose data is on a device, who may therefore start on it, and when it is erased.

Two pure functions carry the promise. `matching` says which stored record a device has, with
`guessing` for the drives that it cannot be sure of. `states` is the table of all that can happen to
a record. The other modules only bring facts to those two:

- `records` has the stored values, and `updates` puts a change into them.
- `policies` says what the configuration wants for each device.
- `standing` joins record and policy into what holds for a present device.
- The events come from `entry` for the gate, `orders` for a person's commands, `erasing` for the
  eraser, and `visits`, `loans` and `evidence` for what `serve` sees by itself.
- `assessment` puts those steps in order, for one whole look at a node.
- `older` opens what earlier releases stored, and `export` writes what 0.3.0 needs after a rollback.
- `datareasons` has the words for people.
"""
