//! What every request goes through, whatever its protocol: connections, limits and the token.

mod activity;
pub(crate) mod body;
pub(crate) mod budget;
mod connection;
mod front;
pub(crate) mod listener;
mod response;

pub(crate) use front::{Arrival, REQUEST_OVERHEAD};
