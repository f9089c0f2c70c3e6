//! Raw memory: the pages of an arena, and the store that holds a program's weights.
#![allow(unsafe_code)]

mod first_touch;
mod pages;
mod store;

pub use pages::{Pages, prefault};
pub use store::{Store, StoreBlock};
