"""Retention: whose data is on a device, who may therefore start on it, and when it is erased.

Begin with `records`, which has the stored values. Then read the two pure functions that keep
tenants' data apart:

- `matching` says which stored record a device has. `guessing` takes over for a drive that might
  be any of several.
- `states` is the table of all that can happen to a record, and of who may start in each state.

The other modules bring facts to those two, or read their results:

- `policies` says what the configuration wants for each device.
- `standing` joins a record and a policy into what applies to a present device.
- The events come from `entry` for the gate, `orders` for a person's commands, `erasing` for the
  eraser, and `visits`, `loans` and `evidence` for what `serve` sees by itself.
- `updates` puts a change into the records, also where the device's record is a guess.
- `assessment` goes from records that are matched already to the holds of a whole node.
- `erasemethods` says whether a drive can be erased, and how. `receipts` is the proof afterwards.
- `older` opens what earlier releases stored, and `export` writes what 0.3.0 needs after a rollback.
- `retentionreasons` has the words for people.

Throughout the package, `node` is a node's stored records, `host` is the inventory of its devices,
and `vf` is the index of a VF, or None for the device itself. Nothing is changed in place: a
function such as `with_event` returns new records.
"""
