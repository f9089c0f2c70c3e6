//! Hands a node whose shapes are known, but for which there is no kernel, to the interpreter.

use tindra_backend::{Error, Result};
use tindra_ir::{DType, Op, Tensor, Value};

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
        // Copy the inputs into tensors.
        let mut operands = (0..call.operands.len()).map(|index| call.operand(index));
        let mut arguments = Vec::with_capacity(self.arguments.len());
        for argument in &self.arguments {
            arguments.push(Value::from(match argument {
                Argument::Constant(tensor) => tensor.clone(),
                Argument::Operand(dtype) => {
                    let operand = operands.next().expect("lowering lists each one");
                    let length = operand.count() * operand.element_bytes;
                    let bytes = if length == 0 {
                        &[]
                    } else {
                        std::slice::from_raw_parts(operand.start(), length)
                    };
                    Tensor::from_bytes(*dtype, operand.shape, bytes)?
                }
            }));
        }

        // Evaluate the node, without reporting it to the observer as a further step.
        let quiet = call.run.with_observer(None);
        let results = tindra_interpreter::evaluate(
            &self.op,
            &arguments,
            call.sizes,
            self.largest_tensor,
            &quiet,
        )?;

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
            if !bytes.is_empty() {
                output
                    .start::<u8>()
                    .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            }
        }
        Ok(())
    }
}
