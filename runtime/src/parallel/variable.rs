use tindra_ir::op::BinaryOp;

use super::{Operand, ParallelDevice, ParallelTensor};
use crate::{Error, Result};

/// Keeps a value on each component, of one element type for good. Dropping it frees them.
///
/// An assignment that is refused changes nothing. After one that fails on a device, the variable's
/// value is that failure until it is [assigned](Self::assign) anew, so that a lost update cannot go
/// unnoticed.
#[derive(Debug)]
pub struct Variable {
    device: ParallelDevice,
    value: ParallelTensor,
}

impl ParallelDevice {
    /// Makes a variable. Its calls have this handle's priority and timeout.
    pub fn variable(&self, initial: impl Into<Operand>) -> Result<Variable> {
        Ok(Variable {
            device: self.clone(),
            value: self.place(initial.into())?,
        })
    }

    /// Makes a tensor of this device out of an operand: a plain one is broadcast.
    fn place(&self, operand: Operand) -> Result<ParallelTensor> {
        match operand {
            Operand::Plain(tensor) => self.broadcast(tensor),
            Operand::Parallel(tensor) => self.check_owns(&tensor).map(|()| tensor),
        }
    }
}

impl Variable {
    /// Its value after the assignments so far. Later ones do not change that.
    pub fn read(&self) -> ParallelTensor {
        self.value.clone()
    }

    /// Gives it another value, of any shape.
    pub fn assign(&mut self, value: impl Into<Operand>) -> Result<()> {
        let value = value.into();
        let held = self.value.dtype();
        let given = value.ty(0).dtype();
        if given != held {
            return Err(Error::invalid(format!(
                "a variable of {held} cannot be assigned {given}; cast the value first"
            )));
        }
        self.value = self.device.place(value)?;
        Ok(())
    }

    /// Adds to it, on each component.
    pub fn assign_add(&mut self, value: impl Into<Operand>) -> Result<()> {
        self.value = self.device.binary(BinaryOp::Add, &self.value, value)?;
        Ok(())
    }
}
