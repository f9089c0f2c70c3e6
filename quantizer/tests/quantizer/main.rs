//! The quantizer on small graphs, with the interpreter as its engine.

mod layers;
mod net;
mod numbers;
mod profiles;
mod regions;
mod search;
