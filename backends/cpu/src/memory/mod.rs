//! Raw memory: the pages of an arena, and the store that holds a program's weights.
#![allow(unsafe_code)]

mod first_touch;
mod growing;
mod pages;
#[cfg(sanitized)]
pub mod sanitizer;
mod store;

pub use growing::Extension;
pub use pages::{Pages, prefault};
pub use store::{Store, StoreBlock};

/// The poisoned bytes after each buffer of an arena, in a build for AddressSanitizer.
pub const REDZONE: usize = if cfg!(sanitized) { 256 } else { 0 };
