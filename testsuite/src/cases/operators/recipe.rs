//! How an operator case is written down: a description of each operand, and the nodes that read
//! them.

use tindra_ir::{Bindings, Builder, DType, Dim, Graph, Op, Result, Tensor, TensorType, ValueId};

use crate::cases::Checked;
use crate::random::{Random, convert};

/// What a tensor is filled with.
#[derive(Clone, Copy)]
pub(super) enum Numbers {
    /// Of both signs where the type has them, and small enough for sums not to overflow.
    Any,
    Positive,
    /// Whole numbers in this range, without its end.
    Whole(i64, i64),
    /// Floats in this range.
    Between(f64, f64),
    /// Also NaN, both infinities, both zeros, ties and large numbers.
    Awkward,
}

impl Numbers {
    pub(super) fn draw(
        self,
        ty: &TensorType,
        sizes: &Bindings,
        random: &mut Random,
    ) -> Checked<Tensor> {
        const AWKWARD: [f64; 10] = [
            f64::NAN,
            f64::INFINITY,
            f64::NEG_INFINITY,
            0.0,
            -0.0,
            0.5,
            2.5,
            -1.5,
            60.0,
            -60.0,
        ];
        let dims = ty.shape().unwrap_or_default().iter();
        let shape: Vec<_> = dims.map(|dim| sizes.size(dim)).collect::<Result<_, _>>()?;
        let dtype = ty.dtype();
        let number = |index: usize| match self {
            Self::Awkward if index < AWKWARD.len() => AWKWARD[index],
            Self::Whole(low, high) => random.between(low as f64, high as f64).floor(),
            Self::Between(low, high) => random.between(low, high),
            _ if dtype == DType::Bool => random.below(2) as f64,
            Self::Positive if dtype.is_float() => random.between(0.25, 3.0),
            _ if dtype.is_float() => random.between(-2.0, 2.0),
            Self::Positive => random.between(1.0, 6.0).floor(),
            _ if dtype.is_signed_integer() => random.between(-9.0, 10.0).floor(),
            _ => random.between(0.0, 10.0).floor(),
        };
        let numbers = (0..shape.iter().product()).map(number).collect();
        convert(&shape, numbers, dtype)
    }
}

#[derive(Clone)]
pub(super) struct Operand {
    /// Sizes with spaces between them; `n` is the symbol.
    shape: &'static str,
    /// The case's own, unless set.
    dtype: Option<DType>,
    numbers: Numbers,
    kind: OperandKind,
}

#[derive(Clone)]
enum OperandKind {
    /// An input of the graph.
    Input,
    /// A constant of random numbers.
    Weights,
    /// This very constant.
    Fixed(Tensor),
    /// A vector that lists `shape`.
    Sizes,
}

pub(super) fn input(shape: &'static str) -> Operand {
    Operand {
        shape,
        dtype: None,
        numbers: Numbers::Any,
        kind: OperandKind::Input,
    }
}

pub(super) fn weights(shape: &'static str) -> Operand {
    Operand {
        kind: OperandKind::Weights,
        ..input(shape)
    }
}

pub(super) fn ints(values: &[i64]) -> Operand {
    fixed(Tensor::vector(values.to_vec()))
}

pub(super) fn fixed(tensor: Tensor) -> Operand {
    Operand {
        kind: OperandKind::Fixed(tensor),
        ..input("")
    }
}

pub(super) fn sizes(shape: &'static str) -> Operand {
    Operand {
        kind: OperandKind::Sizes,
        ..input(shape)
    }
}

impl Operand {
    pub(super) fn of(self, dtype: DType) -> Self {
        Self {
            dtype: Some(dtype),
            ..self
        }
    }

    pub(super) fn with(self, numbers: Numbers) -> Self {
        Self { numbers, ..self }
    }

    fn dims(&self) -> Vec<Dim> {
        self.shape
            .split_whitespace()
            .map(|size| size.parse::<i64>().map_or(Dim::symbol(size), Dim::from))
            .collect()
    }
}

/// Adds the nodes, and gives the outputs.
pub(super) type Build = dyn Fn(&mut Builder, &[ValueId]) -> Result<Vec<ValueId>> + Send + Sync;

pub(super) fn all_results(
    builder: &mut Builder,
    op: Op,
    operands: &[ValueId],
) -> Result<Vec<ValueId>> {
    let node = builder.node(op, operands)?;
    Ok(builder.graph().results(node).to_vec())
}

/// One variant of an operator, which gives a case for each of its element types.
pub(super) struct Recipe {
    pub(super) operator: String,
    pub(super) variant: String,
    /// The first is also run at many sizes.
    pub(super) dtypes: Vec<DType>,
    pub(super) build: Box<Build>,
    pub(super) operands: Vec<Operand>,
}

/// A recipe, built for one element type.
pub(super) struct Sample {
    pub(super) graph: Graph,
    /// What to fill each of its inputs with.
    pub(super) inputs: Vec<Numbers>,
}

impl Recipe {
    pub(super) fn sample(&self, dtype: DType) -> Checked<Sample> {
        let mut builder = Builder::new();
        let mut inputs = Vec::new();
        let mut operands = Vec::new();
        let mut random = Random::new(99);
        for operand in &self.operands {
            let ty = || TensorType::new(operand.dtype.unwrap_or(dtype), operand.dims());
            operands.push(match &operand.kind {
                OperandKind::Input => {
                    inputs.push(operand.numbers);
                    builder.input(&format!("x{}", inputs.len()), ty())?
                }
                OperandKind::Weights => {
                    let tensor = operand.numbers.draw(&ty(), &Bindings::new(), &mut random)?;
                    builder.constant(tensor)?
                }
                OperandKind::Fixed(tensor) => builder.constant(tensor.clone())?,
                OperandKind::Sizes => builder.dims(&operand.dims())?,
            });
        }
        let results = (self.build)(&mut builder, &operands)?;
        for (index, result) in results.into_iter().enumerate() {
            builder.output(&format!("y{index}"), result)?;
        }
        Ok(Sample {
            graph: builder.finish()?,
            inputs,
        })
    }
}
