//! A complete backend for a few `f32` operators. `docs/backends.md` walks through it.

use std::sync::{Arc, Mutex, PoisonError};

use tindra::backend::{
    Backend, CompileOptions, Error, Memory, Parallel, Program, Result, Run, Runner,
};
use tindra::ir::op::{BinaryOp, UnaryOp};
use tindra::ir::{Bindings, DType, Graph, NodeId, Op, Tensor, Value};

pub struct Tiny;

impl Backend for Tiny {
    fn name(&self) -> &str {
        "tiny"
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        // A fact is what is known of a value before the graph runs, such as its type and shape.
        let operands = graph.operands(node);
        let facts = || operands.iter().map(|&operand| graph.fact(operand));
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
        let mut constants = Vec::new();
        for value in graph.values() {
            constants.push(match graph.constant(value) {
                Some(constant) => Value::from(constant.load()?),
                None => Value::None,
            });
        }
        Ok(Arc::new(TinyProgram { graph, constants }))
    }
}

struct TinyProgram {
    graph: Graph,
    /// One entry for each of the graph's values: `Value::None` unless it is a constant.
    constants: Vec<Value>,
}

impl Program for TinyProgram {
    fn runner(self: Arc<Self>) -> Box<dyn Runner> {
        Box::new(TinyRunner(self))
    }

    fn memory(&self, sizes: &Bindings) -> Result<Memory> {
        // The runner frees nothing until it returns, so all intermediate values count at once.
        let graph = &self.graph;
        let mut intermediates = 0usize;
        for value in graph.values() {
            let is_computed = graph.constant(value).is_none() && graph.producer(value).is_some();
            if is_computed && !graph.is_output(value) {
                let bytes = graph.fact(value).ty().tensor()?.bytes(sizes)?;
                intermediates = intermediates.saturating_add(bytes);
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
struct TinyRunner(Arc<TinyProgram>);

impl Runner for TinyRunner {
    fn run(&mut self, inputs: &[Value], outputs: &mut [Value], run: &Run<'_>) -> Result<()> {
        let graph = &self.0.graph;
        let mut values = self.0.constants.clone();
        for (id, input) in graph.inputs().iter().zip(inputs) {
            values[id.index()] = input.clone();
        }

        // Nodes come in topological order, so each finds its operands computed.
        for node in graph.nodes() {
            let op = graph.op(node);
            if matches!(op, Op::Constant(_)) {
                continue;
            }
            // This is where urgent requests overtake, and where a cancelled one stops.
            run.parallel().checkpoint()?;

            let mut operands = Vec::new();
            for id in graph.operands(node) {
                operands.push(values[id.index()].tensor()?);
            }
            let result = compute(op, &operands, run.parallel())
                .map_err(|error| error.at(graph.describe(node)))?;
            let result_id = graph.results(node)[0];
            values[result_id.index()] = result.into();
        }

        for (id, output) in graph.outputs().iter().zip(outputs) {
            *output = values[id.index()].clone();
        }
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
        (Op::MatMul(options), &[a, b]) => matmul(a, b, options.transpose_b, parallel),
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

/// Applies `function` to each pair of elements, broadcasting as NumPy does.
fn broadcast(a: &Tensor, b: &Tensor, function: impl Fn(f32, f32) -> f32) -> Result<Tensor> {
    let shape = broadcast_shape(a, b)?;
    let a_elements = a.as_slice::<f32>()?;
    let b_elements = b.as_slice::<f32>()?;
    let mut result = Tensor::zeros(DType::F32, &shape)?;
    for (index, y) in result.as_mut_slice()?.iter_mut().enumerate() {
        let left = a_elements[operand_index(a.shape(), &shape, index)];
        let right = b_elements[operand_index(b.shape(), &shape, index)];
        *y = function(left, right);
    }
    Ok(result)
}

/// Shapes are aligned at their last axes. An axis that is missing or of size 1 fits any other.
fn broadcast_shape(a: &Tensor, b: &Tensor) -> Result<Vec<usize>> {
    let rank = a.shape().len().max(b.shape().len());
    let mut a_sizes = a.shape().iter().rev().copied();
    let mut b_sizes = b.shape().iter().rev().copied();
    let mut shape = vec![0; rank];
    for result_size in shape.iter_mut().rev() {
        let a_size = a_sizes.next().unwrap_or(1);
        let b_size = b_sizes.next().unwrap_or(1);
        *result_size = match (a_size, b_size) {
            (1, size) | (size, 1) => size,
            _ if a_size == b_size => a_size,
            _ => return Err(mismatch(a, b)),
        };
    }
    Ok(shape)
}

/// Which element of an operand is broadcast to the result's element `result_index`.
fn operand_index(operand_shape: &[usize], result_shape: &[usize], result_index: usize) -> usize {
    let mut index = 0;
    let mut stride = 1;
    let mut remaining = result_index;
    for (&size, &result_size) in operand_shape.iter().rev().zip(result_shape.iter().rev()) {
        let coordinate = remaining % result_size;
        remaining /= result_size;
        if size > 1 {
            index += coordinate * stride;
        }
        stride *= size;
    }
    index
}

/// Multiplies `a`, of M by K, with `b`, of K by N or, if `transpose_b`, of N by K.
fn matmul(a: &Tensor, b: &Tensor, transpose_b: bool, parallel: &dyn Parallel) -> Result<Tensor> {
    let (m, k, n) = match (a.shape(), b.shape()) {
        (&[m, k], &[b_k, n]) if !transpose_b && k == b_k => (m, k, n),
        (&[m, k], &[n, b_k]) if transpose_b && k == b_k => (m, k, n),
        _ => return Err(mismatch(a, b)),
    };
    let (b_stride_k, b_stride_n) = if transpose_b { (1, k) } else { (n, 1) };
    let a = a.as_slice::<f32>()?;
    let b = b.as_slice::<f32>()?;
    let mut result = Tensor::zeros(DType::F32, &[m, n])?;

    // Each piece of parallel work is one row. A row's lock is never contended: it only proves to
    // the compiler that no two pieces write the same row.
    let rows: Vec<Mutex<&mut [f32]>> = result
        .as_mut_slice()?
        .chunks_mut(n.max(1))
        .map(Mutex::new)
        .collect();
    parallel.for_each(rows.len(), &|row, _lane| {
        let mut result_row = rows[row].lock().unwrap_or_else(PoisonError::into_inner);
        for (column, y) in result_row.iter_mut().enumerate() {
            *y = (0..k)
                .map(|i| a[row * k + i] * b[i * b_stride_k + column * b_stride_n])
                .sum();
        }
    })?;
    Ok(result)
}
