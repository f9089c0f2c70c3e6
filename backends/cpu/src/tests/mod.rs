//! Seeded property tests: each kernel, on each instruction set, against the interpreter, over
//! awkward sizes.

mod attention;
mod convolution;
mod corners;
mod elementwise;
mod enlarging;
mod harness;
mod joining;
mod movement;
mod products;
mod quantized;
mod recurrent;
mod rows;
mod runs;
#[cfg(sanitized)]
mod sanitizer;
