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
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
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
        let quiet = call.run.with_observer(None);
        let results = tindra_interpreter::evaluate(
            &self.op,
            &arguments,
            call.sizes,
            self.largest_tensor,
            &quiet,
        )?;
        for (result, output) in results.iter().zip(operands) {
            let (shape, bytes) = result
                .tensor()
                .map(|tensor| (tensor.shape(), tensor.bytes()))?;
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
