//! Every operator of Tindra's IR, written plainly: the oracle that faster backends are compared
//! with.
//!
//! Elements of any type are read as `f64` or `i128`, computed with in that type, and rounded once
//! when they are stored, so each operator is one loop. Each node's operands go through its type
//! rule before its loop sees them.
//!
//! ```
//! use tindra_backend::Run;
//! use tindra_ir::{Bindings, Op, Tensor, op::BinaryOp};
//!
//! let operands = [Tensor::vector(vec![1.0f32, 2.0]).into(), Tensor::scalar(10.0f32).into()];
//! let add = Op::Binary(BinaryOp::Add);
//! let sizes = Bindings::new();
//! let run = Run::default();
//! let results = tindra_interpreter::evaluate(&add, &operands, &sizes, usize::MAX, &run)?;
//! assert_eq!(results[0].tensor()?.as_slice::<f32>()?, [11.0, 12.0]);
//! # Ok::<(), tindra_backend::Error>(())
//! ```
#![forbid(unsafe_code)]

/// Returns an invalid-operand error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(tindra_backend::Error::invalid(format!($($message)*)));
        }
    };
}

mod backend;
mod budget;
mod cache;
mod constants;
mod containers;
mod context;
mod control;
mod custom;
mod dispatch;
mod element;
mod execute;
mod in_place;
mod kernels;
mod strings;
mod walk;

pub use backend::Interpreter;
pub use dispatch::{evaluate, run_nested};

/// What Tindra's CPU backend shares with the interpreter. It is not part of the public API.
#[doc(hidden)]
pub mod shared {
    pub use crate::budget::{Budget, Charge};
    pub use crate::cache::{Kept, check_mask, planned_rows};
    pub use crate::context::{NodeContext, Scratch, take};
    pub use crate::control::run_control;
    pub use crate::dispatch::{evaluate_owned, infer_from_values};
    pub use crate::execute::has_foreseeable_size;
    pub use crate::kernels::random::next_seed;
    pub use crate::kernels::scalar::{binary_float, binary_int, unary_float};
}
