"""What a change of the host would do, and what stands in its way. Nothing here does I/O.

Each planner takes one look at the host and returns values, which `provision/` then carries out.

- `steps` has those values. Begin there, and go on with `phases`, the order of `prepare`'s work.
- `drivers` plans `bind` and `unbind`, and `driverphases` has `prepare` make the same moves.
- `pfs` and `vfs` plan VFs, and `cards` plans mediated devices and vGPUs. `cardreasons` says why
  a card makes none.
- `assignedcards` and `clearing` plan the change of a card from one use to another, and `cardorders`
  judges the orders of `assign`.
- `serials` plans which devices are opened for their serials.
- `preview` says in words what another configuration would change.
"""
