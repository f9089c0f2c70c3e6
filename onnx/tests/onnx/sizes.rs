//! Requests whose sizes a model cannot take, as written and after the rewrites.

use tindra_backend::{Backend, CompileOptions, Run};
use tindra_interpreter::Interpreter;
use tindra_ir::op::{BinaryOp, Conv, UnaryOp, Window};
use tindra_ir::{
    Bindings, Builder, DType, Dim, Graph, Op, Result, Tensor, TensorType, Value, ValueId,
};

fn rewritten(graph: Graph) -> Graph {
    let sizes = Bindings::new();
    let run = Run::default();
    tindra_ir::rewrite(graph, &|op, operands| {
        tindra_interpreter::evaluate(op, operands, &sizes, 1 << 30, &run).ok()
    })
}

/// A graph of `f32` inputs with these shapes, such as `"n 3"`, and one output.
fn graph(
    shapes: &[&str],
    build: impl FnOnce(&mut Builder, &[ValueId]) -> Result<ValueId>,
) -> Graph {
    let mut builder = Builder::new();
    let dim = |size: &str| size.parse::<i64>().map_or(Dim::symbol(size), Dim::from);
    let mut inputs = Vec::new();
    for (k, shape) in shapes.iter().enumerate() {
        let ty = TensorType::new(DType::F32, shape.split(' ').map(dim));
        inputs.push(builder.input(&format!("x{k}"), ty).unwrap());
    }
    let y = build(&mut builder, &inputs).unwrap();
    builder.output("y", y).unwrap();
    builder.finish().unwrap()
}

fn run(graph: &Graph, shapes: &[&[usize]]) -> tindra_backend::Result<Tensor> {
    let zeros = |shape: &&[usize]| Value::from(Tensor::zeros(DType::F32, shape).unwrap());
    let inputs: Vec<Value> = shapes.iter().map(zeros).collect();
    let program = Interpreter::new().compile(graph.clone(), &CompileOptions::default())?;
    let mut outputs = [Value::None];
    program
        .runner()
        .run(&inputs, &mut outputs, &Run::default())?;
    Ok(outputs[0].tensor()?.clone())
}

#[track_caller]
fn says(graph: &Graph, shapes: &[&[usize]], words: &str) {
    for graph in [graph.clone(), rewritten(graph.clone())] {
        let error = run(&graph, shapes).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

fn table(b: &mut Builder) -> Result<ValueId> {
    b.constant(Tensor::zeros(DType::F32, &[512, 4])?)
}

#[test]
fn a_sliced_table_limits_the_length() {
    let graph = graph(&["batch length 4"], |b, x| {
        let table = table(b)?;
        let rows = b.slice(table, 0, 0, Dim::symbol("length"))?;
        b.binary(BinaryOp::Add, x[0], rows)
    });
    for length in [513, 600, 50_000] {
        let words = format!("`length` is {length}, but the model allows at most 512 (");
        says(&graph, &[&[2, length, 4]], &words);
    }
}

#[test]
fn a_gathered_table_limits_the_past_and_the_length_together() {
    let graph = graph(&["past", "length 4"], |b, x| {
        let [past, length] = ["past", "length"].map(Dim::symbol);
        let bounds = [past.clone(), past + length, 1.into()].map(|dim| b.dims(&[dim]).unwrap());
        let positions = b.add(Op::Range, &bounds)?;
        let table = table(b)?;
        let rows = b.add(Op::Gather { axis: 0 }, &[table, positions])?;
        b.binary(BinaryOp::Add, x[1], rows)
    });
    let words = "`past` is 500, but the model allows at most 492 when `length` is 20";
    says(&graph, &[&[500], &[20, 4]], words);
}

#[test]
fn inputs_that_must_agree_are_both_named() {
    let graph = graph(&["a 4", "b 4"], |b, x| b.binary(BinaryOp::Add, x[0], x[1]));
    let words = "`b` is 5 and `a` is 4, but the model needs them to be equal";
    says(&graph, &[&[4, 4], &[5, 4]], words);
}

#[test]
fn a_reshape_asks_for_a_multiple() {
    let graph = graph(&["width 3"], |b, x| {
        b.reshape(x[0], &[(-1).into(), 96.into()])
    });
    for width in [5, 33, 100] {
        let words = format!("`width` is {width}, but the model needs a multiple of 32");
        says(&graph, &[&[width, 3]], &words);
    }
}

#[test]
fn a_window_asks_for_room() {
    let graph = graph(&["1 1 height width"], |b, x| {
        let weights = b.constant(Tensor::zeros(DType::F32, &[1, 1, 7, 7])?)?;
        b.add(Op::Conv(Conv::new(Window::default(), 1)), &[x[0], weights])
    });
    says(
        &graph,
        &[&[1, 1, 9, 3]],
        "`width` is 3, but the model needs at least 7",
    );
}

#[test]
fn a_computed_size_of_zero_is_right_or_refused() {
    let graph = graph(&["a b", "n"], |b, x| {
        let target = b.dims(&[Dim::symbol("n"), Dim::symbol("b")])?;
        let reshaped = b.add(Op::Reshape { zero_copies: true }, &[x[0], target])?;
        // The rewrites then keep only the sizes, and drop the reshape.
        b.add(Op::Shape, &[reshaped])
    });
    // ONNX reads the target as `[2, 0]`, where the types say `[0, 0]`.
    says(&graph, &[&[2, 0], &[0]], "Reshape's target is 0");
    for (a, b) in [(2, 3), (0, 3), (2, 0)] {
        let shape = run(&rewritten(graph.clone()), &[&[a, b], &[a]]).unwrap();
        assert_eq!(shape, Tensor::vector(vec![a as i64, b as i64]));
    }
}

#[test]
fn a_branch_refuses_a_computed_size_of_zero_after_an_export_too() {
    let branch = graph(&["a b", "n"], |b, x| {
        let target = b.dims(&[Dim::symbol("n"), Dim::symbol("b")])?;
        let reshaped = b.add(Op::Reshape { zero_copies: true }, &[x[0], target])?;
        b.add(Op::Shape, &[reshaped])
    });
    let graph = graph(&["a b", "n", "1"], |b, x| {
        let condition = b.cast(x[2], DType::Bool)?;
        let (then, otherwise) = (branch.clone().into(), branch.into());
        b.add(Op::If { then, otherwise }, &[condition, x[0], x[1]])
    });
    let exported = crate::export::round_trip(&rewritten(graph));
    says(&exported, &[&[2, 0], &[0], &[1]], "Reshape's target is 0");
    let shape = run(&exported, &[&[2, 3], &[2], &[1]]).unwrap();
    assert_eq!(shape, Tensor::vector(vec![2i64, 3]));
}

#[test]
fn an_empty_batch_may_be_reshaped_after_data_has_decided_a_size() {
    let graph = graph(&["n"], |b, x| {
        let found = b.add(Op::NonZero, &[x[0]])?;
        let target = b.dims(&[1.into(), Dim::symbol("n")])?;
        b.add(Op::Reshape { zero_copies: true }, &[found, target])
    });
    assert_eq!(run(&rewritten(graph), &[&[0]]).unwrap().shape(), [1, 0]);
}

#[test]
fn adding_zero_clears_the_sign_of_zero() {
    let graph = graph(&["1"], |b, x| {
        let negative = b.unary(UnaryOp::Neg, x[0])?;
        let zero = b.scalar(DType::F32, 0.0)?;
        b.binary(BinaryOp::Add, negative, zero)
    });
    let sum = run(&rewritten(graph), &[&[1]]).unwrap();
    assert!(sum.as_slice::<f32>().unwrap()[0].is_sign_positive());
}
