//! The operators that ONNX Runtime's optimiser, quantizers and model builder write in its own
//! domains.

pub mod aliases;
pub mod attention;
mod blocks;
pub mod channels_last;
mod constant_bytes;
pub mod experts;
pub mod fused;
pub mod group_query;
pub mod hybrid;
mod kv_cache;
pub mod lstm;
pub mod nchwc;
pub mod packed;
pub mod quantized;

pub const DOMAIN: &str = "com.microsoft";
