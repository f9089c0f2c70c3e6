use std::ops::Index;

use tindra_ir::{Error, Tensor, Value};
use tindra_runtime::Context;

use crate::Result;

/// What a run gave, by name or by position.
///
/// `outputs["logits"]` and `outputs[0]` panic where [`Self::get`] and [`Self::at`] fail.
#[derive(Clone, Debug)]
pub struct Outputs(Context);

impl Outputs {
    pub(crate) fn new(mut context: Context) -> Self {
        context.clear_inputs();
        Self(context)
    }

    /// An output that is a tensor. The error lists the names that there are.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        let tensor = self.value(name)?.tensor();
        Ok(tensor.map_err(|error| error.at(format_args!("output {name:?}")))?)
    }

    /// The output at this position in the model's order, if it is a tensor.
    pub fn at(&self, position: usize) -> Result<&Tensor> {
        let Some((name, _)) = self.iter().nth(position) else {
            let count = self.iter().count();
            let problem = format!("there is no output {position}; the model gives {count}");
            return Err(Error::Invalid(problem).into());
        };
        self.get(name)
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

impl Index<&str> for Outputs {
    type Output = Tensor;

    fn index(&self, name: &str) -> &Tensor {
        self.get(name).unwrap_or_else(|error| panic!("{error}"))
    }
}

impl Index<usize> for Outputs {
    type Output = Tensor;

    fn index(&self, position: usize) -> &Tensor {
        self.at(position).unwrap_or_else(|error| panic!("{error}"))
    }
}
