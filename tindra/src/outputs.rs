use tindra_ir::{Tensor, Value};
use tindra_runtime::Context;

use crate::Result;

/// What a run gave, by name.
#[derive(Clone, Debug)]
pub struct Outputs(pub(crate) Context);

impl Outputs {
    /// An output that is a tensor. The error lists the names that there are.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        let tensor = self.value(name)?.tensor();
        Ok(tensor.map_err(|error| error.at(format_args!("output {name:?}")))?)
    }

    /// An output of any kind.
    pub fn value(&self, name: &str) -> Result<&Value> {
        Ok(self.0.output(name)?)
    }

    /// Moves a tensor out, so that [`Tensor::into_vec`] need not copy it, and leaves
    /// [`Value::None`].
    pub fn take(&mut self, name: &str) -> Result<Tensor> {
        let tensor = self.get(name)?.clone();
        *self.0.output_mut(name)? = Value::None;
        Ok(tensor)
    }

    /// Every output, in the model's order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.outputs()
    }
}
