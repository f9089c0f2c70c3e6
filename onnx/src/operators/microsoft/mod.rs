//! The operators that ONNX Runtime's optimiser and quantizers write in its own domains.

pub mod aliases;
pub mod attention;
pub mod channels_last;
mod constant_bytes;
pub mod fused;
pub mod group_query;
mod kv_cache;
pub mod lstm;
pub mod nchwc;
pub mod packed;
pub mod quantized;

const DOMAIN: &str = "com.microsoft";
