//! Import and export, with the interpreter behind them. The pitfalls of the format are tested in
//! the `tindra` crate, on every backend.

mod cases;
mod export;
mod mutation;
mod names;
mod sizes;
mod table;
mod wire;
