//! Hands a node whose shapes are known, but for which there is no kernel, to the interpreter.

use tindra_backend::{Error, Result};
use tindra_interpreter::shared::{NodeContext, evaluate_owned};
use tindra_ir::{DType, Op, Tensor, Value};

use super::copy::copy_bytes;
use super::{Call, Kernel};

/// `(those of the node's operands that are not constants..., its results...)`, all contiguous.
pub struct Fallback {
    pub op: Op,
    pub arguments: Vec<Argument>,
    pub largest_tensor: usize,
}

pub enum Argument {
    Constant(Tensor),
    Operand(DType),
}

impl Kernel for Fallback {
    /// # Safety
    /// Every operand is contiguous. There is an input of its type for each [`Argument::Operand`].
    /// The outputs' shapes and sizes are checked here.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        // The observer has been told of this step already.
        let quiet = call.run.with_observer(None);
        let cx = &NodeContext::new(self.largest_tensor, quiet, call.budget);
        // An input may be larger than a computed tensor can be.
        let input_cx = &NodeContext::new(usize::MAX, quiet, call.budget);

        // Copy the inputs into tensors.
        let mut operands = (0..call.operands.len()).map(|index| call.operand(index));
        let mut arguments = Vec::with_capacity(self.arguments.len());
        for argument in &self.arguments {
            arguments.push(Value::from(match argument {
                Argument::Constant(tensor) => tensor.clone(),
                Argument::Operand(dtype) => {
                    let operand = operands.next().expect("lowering lists each one");
                    let mut tensor = input_cx.zeros(*dtype, operand.shape)?;
                    let bytes = tensor.bytes_mut()?;
                    copy_bytes(call, operand.start(), bytes.as_mut_ptr(), bytes.len())?;
                    tensor
                }
            }));
        }

        let results = evaluate_owned(cx, &self.op, &mut arguments, call.sizes)?;

        // Copy the results into the remaining operands.
        for (result, output) in results.iter().zip(operands) {
            let tensor = result.tensor()?;
            let shape = tensor.shape();
            let bytes = tensor.bytes();
            if shape != output.shape || bytes.len() != output.count() * output.element_bytes {
                return Err(Error::invalid(format!(
                    "the result has shape {shape:?}, not {:?}",
                    output.shape
                )));
            }
            copy_bytes(call, bytes.as_ptr(), output.start(), bytes.len())?;
        }
        for value in arguments.into_iter().chain(results) {
            cx.release(value);
        }
        Ok(())
    }
}
