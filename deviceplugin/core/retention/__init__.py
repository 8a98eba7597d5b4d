"""Retention: whose data is on a device, who may therefore start on it, and when it is erased.

Two pure functions carry the promise. `matching` says which stored record a device has, and `states`
is the table of all that can happen to a record. The other modules only bring facts to those two:

- `records` has the stored values.
- `policies` says what the configuration wants for each device.
- `standing` joins record and policy into what holds for a present device.
- The writers are `entry` for the gate, `evidence` for what `serve` sees by itself, `orders`
  for a person's commands, and `erasing` for the eraser.
- `assessment` puts those steps in order, for one whole look at a node.
- `older` opens what earlier releases stored, and writes what they need after a rollback.
- `datareasons` has the words for people.
"""
