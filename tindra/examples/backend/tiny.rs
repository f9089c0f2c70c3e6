//! A complete backend for a few `f32` operators. `docs/backends.md` walks through it.

use std::sync::{Arc, Mutex, PoisonError};

use tindra::backend::{
    Backend, CompileOptions, Error, Memory, Parallel, Program, Result, Run, Runner,
};
use tindra::ir::op::{BinaryOp, UnaryOp};
use tindra::ir::{Bindings, DType, Graph, NodeId, Op, Tensor, Value, ValueId};

pub struct Tiny;

impl Backend for Tiny {
    fn name(&self) -> &str {
        "tiny"
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        let facts = || {
            graph
                .operands(node)
                .iter()
                .map(|&operand| graph.fact(operand))
        };
        if !facts().all(|fact| fact.dtype() == DType::F32 && fact.rank().is_some()) {
            return Err("it takes only f32 tensors of known rank".into());
        }
        match graph.op(node) {
            Op::Identity
            | Op::Unary(UnaryOp::Neg | UnaryOp::Relu)
            | Op::Binary(BinaryOp::Add | BinaryOp::Pow) => Ok(()),
            Op::MatMul(_) if facts().all(|fact| fact.rank() == Some(2)) => Ok(()),
            _ => Err("it has no kernel for that".into()),
        }
    }

    fn compile(&self, graph: Graph, _: &CompileOptions<'_>) -> Result<Arc<dyn Program>> {
        // Weights may still be in their file, which can change once this returns.
        let load = |value| {
            graph
                .constant(value)
                .map_or(Ok(Value::None), |constant| constant.load().map(Value::from))
        };
        let constants = graph.values().map(load).collect::<Result<_, _>>()?;
        Ok(Arc::new(Compiled { graph, constants }))
    }
}

struct Compiled {
    graph: Graph,
    /// One entry for each of the graph's values.
    constants: Vec<Value>,
}

impl Program for Compiled {
    fn runner(self: Arc<Self>) -> Box<dyn Runner> {
        Box::new(Walker(self))
    }

    fn memory(&self, sizes: &Bindings) -> Result<Memory> {
        let (graph, mut intermediates) = (&self.graph, 0usize);
        for value in graph.values() {
            if graph.constant(value).is_none()
                && graph.producer(value).is_some()
                && !graph.is_output(value)
            {
                intermediates =
                    intermediates.saturating_add(graph.fact(value).ty().tensor()?.bytes(sizes)?);
            }
        }
        Ok(Memory::new(self.constant_bytes(), intermediates))
    }

    fn constant_bytes(&self) -> usize {
        self.graph
            .values()
            .filter_map(|value| self.graph.constant(value))
            .map(|constant| constant.byte_length())
            .sum()
    }
}

/// A faster runner would keep an arena here, and write into the outputs that it is given.
struct Walker(Arc<Compiled>);

impl Runner for Walker {
    fn run(&mut self, inputs: &[Value], outputs: &mut [Value], run: &Run<'_>) -> Result<()> {
        let (graph, mut values) = (&self.0.graph, self.0.constants.clone());
        graph
            .inputs()
            .iter()
            .zip(inputs)
            .for_each(|(input, value)| values[input.index()] = value.clone());
        for node in graph
            .nodes()
            .filter(|&node| !matches!(graph.op(node), Op::Constant(_)))
        {
            // This is where urgent requests overtake, and where a cancelled one stops.
            run.parallel().checkpoint()?;
            let operand = |value: &ValueId| values[value.index()].tensor();
            let operands = graph
                .operands(node)
                .iter()
                .map(operand)
                .collect::<Result<Vec<_>, _>>()?;
            let result = compute(graph.op(node), &operands, run.parallel());
            values[graph.results(node)[0].index()] = result
                .map_err(|error| error.at(graph.describe(node)))?
                .into();
        }
        graph
            .outputs()
            .iter()
            .zip(outputs)
            .for_each(|(value, output)| *output = values[value.index()].clone());
        Ok(())
    }
}

fn compute(op: &Op, operands: &[&Tensor], parallel: &dyn Parallel) -> Result<Tensor> {
    match (op, operands) {
        (Op::Identity, &[x]) => Ok(x.clone()),
        (Op::Unary(UnaryOp::Neg), &[x]) => broadcast(x, x, |x, _| -x),
        (Op::Unary(UnaryOp::Relu), &[x]) => broadcast(x, x, |x, _| if x < 0.0 { 0.0 } else { x }),
        (Op::Binary(BinaryOp::Add), &[a, b]) => broadcast(a, b, |a, b| a + b),
        (Op::Binary(BinaryOp::Pow), &[a, b]) => broadcast(a, b, f32::powf),
        (Op::MatMul(product), &[a, b]) => multiply(a, b, product.transpose_b, parallel),
        _ => Err(Error::Unsupported("it has no kernel for that".into())),
    }
}

/// Sizes that are symbols in the graph may turn out not to fit, so kernels check them.
fn mismatch(a: &Tensor, b: &Tensor) -> Error {
    Error::invalid(format!(
        "shapes {:?} and {:?} do not fit together",
        a.shape(),
        b.shape()
    ))
}

fn broadcast(a: &Tensor, b: &Tensor, function: impl Fn(f32, f32) -> f32) -> Result<Tensor> {
    let size =
        |x: &Tensor, from_back: usize| x.shape().iter().rev().nth(from_back).copied().unwrap_or(1);
    let common = |from_back| match (size(a, from_back), size(b, from_back)) {
        (1, size) | (size, 1) => Ok(size),
        (left, right) => (left == right)
            .then_some(left)
            .ok_or_else(|| mismatch(a, b)),
    };
    let shape = (0..a.shape().len().max(b.shape().len()))
        .rev()
        .map(common)
        .collect::<Result<Vec<_>>>()?;
    let position = |x: &Tensor, mut at: usize| {
        let (mut position, mut stride) = (0, 1);
        for (&own, &full) in x.shape().iter().rev().zip(shape.iter().rev()) {
            (position, stride, at) = (position + at % full % own * stride, stride * own, at / full);
        }
        position
    };
    let (left, right, mut y) = (
        a.as_slice()?,
        b.as_slice()?,
        Tensor::zeros(DType::F32, &shape)?,
    );
    for (at, y) in y.as_mut_slice()?.iter_mut().enumerate() {
        *y = function(left[position(a, at)], right[position(b, at)]);
    }
    Ok(y)
}

fn multiply(a: &Tensor, b: &Tensor, transposed: bool, parallel: &dyn Parallel) -> Result<Tensor> {
    let (rows, depth, columns, strides) = match (a.shape(), b.shape(), transposed) {
        (&[rows, depth], &[other, columns], false) if depth == other => {
            (rows, depth, columns, (columns, 1))
        }
        (&[rows, depth], &[columns, other], true) if depth == other => {
            (rows, depth, columns, (1, depth))
        }
        _ => return Err(mismatch(a, b)),
    };
    let (a, b, mut y) = (
        a.as_slice::<f32>()?,
        b.as_slice::<f32>()?,
        Tensor::zeros(DType::F32, &[rows, columns])?,
    );
    // A piece is one row. Its lock is never contended: it only proves to the compiler that rows are
    // disjoint.
    let rows: Vec<Mutex<&mut [f32]>> = y
        .as_mut_slice()?
        .chunks_mut(columns.max(1))
        .map(Mutex::new)
        .collect();
    parallel.for_each(rows.len(), &|row, _lane| {
        for (column, y) in rows[row]
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .iter_mut()
            .enumerate()
        {
            *y = (0..depth)
                .map(|k| a[row * depth + k] * b[k * strides.0 + column * strides.1])
                .sum();
        }
    })?;
    Ok(y)
}
