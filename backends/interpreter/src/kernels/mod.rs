//! One plain loop for each operator, in a file for each of the IR's families of operators.
//!
//! A family's `run` is handed operands that have passed the type rule. Most kernels then write
//! their one result, `y`, through [`KernelCall::fill`]. Their loops count their work with
//! [`NodeContext::tick`], which lets urgent requests overtake and deadlines stop them.
// All kernels have one return type, whether or not they can fail.
#![allow(clippy::unnecessary_wraps)]

mod accumulator;
pub mod attention;
pub mod convolution;
pub mod elementwise;
pub mod features;
pub mod forest;
mod fourier;
pub mod indexing;
pub mod linear;
pub mod movement;
pub mod normalization;
pub mod pooling;
pub mod quantization;
pub mod random;
pub mod recurrent;
pub mod reduction;
pub mod resize;
pub mod sampling;
pub mod scalar;
pub mod selection;
pub mod shaping;
mod sort;
pub mod text;
mod window;

use tindra_backend::Result;
use tindra_ir::{Fact, Tensor};

use crate::context::NodeContext;
use crate::element::{Input, Output};

/// One node's operands, and what its type rule says of its results.
pub struct KernelCall<'a> {
    pub cx: &'a NodeContext<'a>,
    pub operands: &'a [Input<'a>],
    pub results: &'a [Fact],
}

impl<'a> KernelCall<'a> {
    /// The first `N` operands, which the type rule guarantees, so that a kernel can name them.
    fn required<const N: usize>(&self) -> [Input<'a>; N] {
        std::array::from_fn(|index| self.operands[index])
    }

    /// An operand that may be left out.
    fn optional(&self, index: usize) -> Option<Input<'a>> {
        self.operands.get(index).copied()
    }

    /// Allocates the one result, zeroed, and has `kernel` write it unless it is empty.
    pub fn fill(&self, kernel: impl FnOnce(&mut Output<'_>) -> Result<()>) -> Result<Vec<Tensor>> {
        self.fill_all(|results| kernel(&mut results[0]))
    }

    /// Allocates all results, zeroed, and has `kernel` write them unless all are empty.
    fn fill_all(
        &self,
        kernel: impl FnOnce(&mut [Output<'_>]) -> Result<()>,
    ) -> Result<Vec<Tensor>> {
        let allocate = |fact: &Fact| self.cx.zeros(fact.dtype(), &fixed_shape(fact)?);
        let mut results = self
            .results
            .iter()
            .map(allocate)
            .collect::<Result<Vec<_>>>()?;
        // The other axes of an empty tensor may be of any size, so no loop may run over them.
        if !results.iter().all(Tensor::is_empty) {
            let outputs = results.iter_mut().map(|y| Output::new(self.cx, y));
            kernel(&mut outputs.collect::<Result<Vec<_>>>()?)?;
        }
        Ok(results)
    }
}

pub fn fixed_shape(fact: &Fact) -> Result<Vec<usize>> {
    let too_large =
        || tindra_ir::Error::TooLarge(format!("a result of type {} is too large", fact.ty()));
    Ok(fact.ty().tensor()?.fixed_shape().ok_or_else(too_large)?)
}
