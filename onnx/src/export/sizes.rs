//! Computes symbolic sizes from the shapes of a graph's inputs, with nodes whose results an import
//! can follow.

use std::collections::HashMap;

use tindra_ir::{DType, Dim, Graph};

use super::writer::{Wire, Writer};
use crate::error::{Result, unexportable};
use crate::expression::{Expression, Function};

/// The sizes of one graph. Each is computed once, as a vector of one element.
pub struct Sizes {
    /// An input, by its position, and an axis that has the size.
    axes: HashMap<Dim, (usize, i64)>,
    /// Each input and, once it was needed, its shape.
    inputs: Vec<(Wire, Option<Wire>)>,
    computed: HashMap<Dim, Wire>,
}

impl Sizes {
    pub fn new(graph: &Graph, inputs: &[Wire]) -> Self {
        let mut axes = HashMap::new();
        for (position, port) in graph.signature().inputs().iter().enumerate() {
            for (size, axis) in port.ty().shape().unwrap_or_default().iter().zip(0..) {
                axes.entry(size.clone()).or_insert((position, axis));
            }
        }
        Self {
            axes,
            inputs: inputs.iter().map(|&input| (input, None)).collect(),
            computed: HashMap::new(),
        }
    }

    /// Vectors that list these sizes when they are joined; at least one.
    pub fn pieces(&mut self, writer: &Writer, sizes: &[Dim]) -> Result<Vec<Wire>> {
        if sizes.is_empty() {
            return Ok(vec![writer.ints(&[])]);
        }
        // Neighbouring numbers share one constant.
        let runs = sizes.chunk_by(|a, b| a.fixed().is_some() && b.fixed().is_some());
        let mut pieces = Vec::new();
        for run in runs {
            let piece = match run.iter().map(Dim::fixed).collect::<Option<Vec<_>>>() {
                Some(fixed) => Some(writer.ints(&fixed)),
                None => self.one(writer, &run[0]),
            };
            pieces.push(piece.ok_or_else(|| {
                unexportable!("the size {} does not follow from the inputs", run[0])
            })?);
        }
        Ok(pieces)
    }

    /// One size, if it follows from the inputs.
    pub fn one(&mut self, writer: &Writer, size: &Dim) -> Option<Wire> {
        if let Some(wire) = self.at_hand(writer, size) {
            return Some(wire);
        }
        // A `Dim` shows its structure only as text.
        let expression = Expression::parse(&size.to_string())?;
        let (_, wire) = self.compute(writer, &expression)?;
        Some(wire)
    }

    /// A size that takes no arithmetic.
    fn at_hand(&mut self, writer: &Writer, size: &Dim) -> Option<Wire> {
        if let Some(fixed) = size.fixed() {
            return Some(writer.ints(&[fixed]));
        }
        if let Some(&wire) = self.computed.get(size) {
            return Some(wire);
        }
        let &(position, axis) = self.axes.get(size)?;
        let (input, shape) = &mut self.inputs[position];
        let shape = *shape.get_or_insert_with(|| writer.shape(*input));
        let wire = writer.apply("Gather", &[shape, writer.ints(&[axis])]);
        self.computed.insert(size.clone(), wire);
        Some(wire)
    }

    fn compute(&mut self, writer: &Writer, expression: &Expression) -> Option<(Dim, Wire)> {
        let size = expression.to_dim();
        if let Some(wire) = self.at_hand(writer, &size) {
            return Some((size, wire));
        }
        let Expression::Apply(function, operands) = expression else {
            return None;
        };
        let mut total = self.compute(writer, operands.first()?)?;
        for operand in &operands[1..] {
            let next = self.compute(writer, operand)?;
            total = (
                function.of(&total.0, &next.0),
                Self::apply(writer, *function, &total, &next),
            );
        }
        if !size.is_unknown() {
            self.computed.insert(size, total.1);
        }
        Some(total)
    }

    fn apply(
        writer: &Writer,
        function: Function,
        &(ref left, a): &(Dim, Wire),
        &(ref right, b): &(Dim, Wire),
    ) -> Wire {
        let is_natural = |size: &Dim| Dim::from(0).is_at_most(size);
        match function {
            Function::Add => writer.apply("Add", &[a, b]),
            Function::Multiply => writer.apply("Mul", &[a, b]),
            Function::Min => writer.apply("Min", &[a, b]),
            Function::Max => writer.apply("Max", &[a, b]),
            Function::DivideDown if is_natural(left) && is_natural(right) => {
                writer.apply("Div", &[a, b])
            }
            // `Div` rounds toward zero, but `Mod` goes with rounding down.
            Function::DivideDown => {
                let remainder = writer.apply("Mod", &[a, b]);
                let multiple = writer.apply("Sub", &[a, remainder]);
                writer.apply("Div", &[multiple, b])
            }
            // ONNX has no function for this, so a vector of one length is broadcast to the other.
            Function::Broadcast => {
                let row = writer.apply("Expand", &[writer.number(DType::F32, 0.0), a]);
                writer.shape(writer.apply("Expand", &[row, b]))
            }
        }
    }
}
