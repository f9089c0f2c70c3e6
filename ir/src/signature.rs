use std::sync::Arc;

use crate::error::{Error, Result, ensure};
use crate::graph::Assumptions;
use crate::{Bindings, DType, Dim, Tensor, TensorType, Type, Value};

/// One named input or output of a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    name: Arc<str>,
    ty: Type,
}

impl Port {
    pub(crate) fn new(name: Arc<str>, ty: Type) -> Self {
        Self { name, ty }
    }

    /// The name that callers use.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type, whose sizes may be symbolic.
    pub fn ty(&self) -> &Type {
        &self.ty
    }

    fn refuse(&self, problem: String) -> Error {
        Error::input(&self.name, problem)
    }

    fn refuse_shape(&self, given: &[usize], wanted: &[Dim]) -> Error {
        self.refuse(format!(
            "has shape {given:?}, but the model takes {wanted:?}"
        ))
    }

    /// Checks a value against `ty`, which is this port's type or what its optional holds, and notes
    /// the sizes that it gives to symbols.
    fn bind(&self, ty: &Type, value: &Value, sizes: &mut Bindings) -> Result<()> {
        match (ty, value) {
            (Type::Tensor(ty), Value::Tensor(tensor)) => self.bind_tensor(ty, tensor, sizes),
            (Type::Sequence(_), Value::Sequence(dtype, _)) => self.check_member(*dtype),
            (Type::Optional(_), Value::None) => Ok(()),
            (Type::Map(..) | Type::Maps(..), Value::Map(map)) if map.ty() == *ty => Ok(()),
            (Type::Map(..) | Type::Maps(..), Value::Map(map)) => {
                Err(self.refuse(format!("has type {}, but the model takes {ty}", map.ty())))
            }
            (Type::Optional(inner), value) => self.bind(inner, value, sizes),
            _ => Err(self.refuse(format!(
                "is {}, but the model takes {}",
                value.kind(),
                self.ty
            ))),
        }
    }

    /// Checks the type of a sequence's elements.
    fn check_member(&self, given: DType) -> Result<()> {
        if given == self.ty.dtype() {
            return Ok(());
        }
        Err(self.refuse(format!(
            "has elements of type {given}, but the model takes {}",
            self.ty
        )))
    }

    fn bind_tensor(&self, ty: &TensorType, tensor: &Tensor, sizes: &mut Bindings) -> Result<()> {
        if tensor.dtype() != ty.dtype() {
            return Err(self.refuse(format!(
                "has type {}, but the model takes {}",
                tensor.dtype(),
                ty.dtype()
            )));
        }
        self.bind_shape(ty.shape(), tensor.shape(), sizes)
    }

    fn bind_shape(
        &self,
        wanted: Option<&[Dim]>,
        given: &[usize],
        sizes: &mut Bindings,
    ) -> Result<()> {
        let Some(wanted) = wanted else {
            return Ok(());
        };
        let differs = |(dim, &size): (&Dim, &usize)| dim.size().is_some_and(|fixed| fixed != size);
        if given.len() != wanted.len() || wanted.iter().zip(given).any(differs) {
            return Err(self.refuse_shape(given, wanted));
        }
        // A symbol takes its size from the first axis that has it, and the others must agree.
        for (dim, &size) in wanted.iter().zip(given) {
            let Some(symbol) = dim.as_symbol() else {
                continue;
            };
            match sizes.get(symbol) {
                None => sizes
                    .set(symbol, size)
                    .map_err(|error| self.refuse(format!("is too large: {error}")))?,
                Some(earlier) if earlier == size => {}
                Some(earlier) => {
                    return Err(Error::SymbolMismatch {
                        name: self.name.to_string(),
                        symbol: symbol.name().unwrap_or_default().to_owned(),
                        size,
                        earlier,
                    });
                }
            }
        }
        Ok(())
    }

    /// Sizes such as `2*n` can only be checked once every symbol has been seen alone.
    fn check_compound_sizes(&self, given: Option<&[usize]>, sizes: &Bindings) -> Result<()> {
        let (Some(wanted), Some(given)) = (self.ty.shape(), given) else {
            return Ok(());
        };
        let agrees = |(dim, &size): (&Dim, &usize)| {
            dim.as_symbol().is_some() || sizes.value(dim) == i64::try_from(size).ok()
        };
        if wanted.iter().zip(given).all(agrees) {
            Ok(())
        } else {
            Err(self.refuse_shape(given, wanted))
        }
    }
}

/// What a graph takes and gives, without its nodes or weights.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    pub(crate) folded_inputs: Vec<Arc<str>>,
    pub(crate) assumptions: Assumptions,
}

impl Signature {
    /// The inputs, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// The inputs of the source model that have a default, which this graph holds as a constant.
    /// They cannot be fed.
    pub fn folded_inputs(&self) -> impl Iterator<Item = &str> {
        self.folded_inputs.iter().map(|name| &**name)
    }

    /// Checks one value for each input, in order, and replaces `sizes` by those that they give the
    /// symbols. A value of the wrong type or shape is an [`Error::Input`], and two sizes for one
    /// symbol an [`Error::SymbolMismatch`]. Sizes at which the graph's types would be wrong (see
    /// [`Op::Reshape`](crate::Op::Reshape)) are an [`Error::Invalid`].
    pub fn bind(&self, values: &[Value], sizes: &mut Bindings) -> Result<()> {
        self.bind_with_shapes(values, &[], sizes)
    }

    /// As [`Self::bind`], but an input that has one of the `shapes` is a tensor that lies
    /// elsewhere. Its value is not looked at.
    #[doc(hidden)]
    pub fn bind_with_shapes(
        &self,
        values: &[Value],
        shapes: &[Option<&[usize]>],
        sizes: &mut Bindings,
    ) -> Result<()> {
        self.bind_sizes(values, shapes, sizes)?;
        for (port, value) in self.inputs.iter().zip(values) {
            if let Value::Sequence(_, tensors) = value {
                for tensor in tensors.iter() {
                    port.check_member(tensor.dtype())?;
                }
            }
        }
        Ok(())
    }

    /// As [`Self::bind`], but trusts that a sequence holds what it says. Checking that in each
    /// iteration of a loop would take quadratic time.
    #[doc(hidden)]
    pub fn bind_arguments(&self, values: &[Value], sizes: &mut Bindings) -> Result<()> {
        self.bind_sizes(values, &[], sizes)
    }

    fn bind_sizes(
        &self,
        values: &[Value],
        shapes: &[Option<&[usize]>],
        sizes: &mut Bindings,
    ) -> Result<()> {
        ensure!(
            values.len() == self.inputs.len(),
            "expected {} inputs, but got {}",
            self.inputs.len(),
            values.len()
        );
        sizes.clear();
        let shape_of = |index: usize| shapes.get(index).copied().flatten();
        for (index, port) in self.inputs.iter().enumerate() {
            match shape_of(index) {
                Some(shape) => port.bind_shape(port.ty.shape(), shape, sizes)?,
                None => port.bind(&port.ty, &values[index], sizes)?,
            }
        }
        for (index, port) in self.inputs.iter().enumerate() {
            let own = match &values[index] {
                Value::Tensor(tensor) => Some(tensor.shape()),
                _ => None,
            };
            port.check_compound_sizes(shape_of(index).or(own), sizes)?;
        }
        self.assumptions.check(sizes)
    }
}
