//! From an operator to its loop: check the operands, allocate the results, call the kernel.

use tindra_backend::{Error, Result, Run};
use tindra_ir::{Bindings, DType, Fact, Op, Tensor, TensorType, Type, Value};

use crate::context::Context;
use crate::element::{Input, Output};
use crate::execute::execute;
use crate::kernels::{
    attention, elementwise, fourier, indexing, matmul, movement, normalize, ordering, quantize,
    random, recurrent, reduce, resize, sampling, window,
};
use crate::{containers, control, custom};

/// Computes one operator's results. Operands that break its rules are an error, whatever their
/// source.
///
/// `sizes` are those of the graph that the node is in. A result of more than `largest_tensor` bytes
/// is refused before it is allocated. Of `run`, the memory limit is kept and `checkpoint` is called
/// during long loops. A constant that is still in its file, here or in a nested graph, is read anew
/// by each call.
pub fn evaluate(
    op: &Op,
    operands: &[Value],
    sizes: &Bindings,
    largest_tensor: usize,
    run: &Run<'_>,
) -> Result<Vec<Value>> {
    let cx = &Context {
        largest_tensor,
        run: *run,
    };
    match (op, operands) {
        (Op::Constant(constant), []) => Ok(vec![constant.load()?.into()]),
        (Op::Dims(dims), []) => Ok(vec![dims.evaluate(sizes)?.into()]),
        (Op::Identity, [x]) => Ok(vec![x.clone()]),
        (Op::If { .. } | Op::Loop { .. }, _) => {
            run_nested(op, operands, largest_tensor, run, &mut |body, arguments| {
                execute(
                    op.bodies()[body],
                    arguments,
                    largest_tensor,
                    &run.with_observer(None),
                )
            })
        }
        _ if !op.takes_only_tensors() => on_values(cx, op, operands),
        _ => {
            let tensors = operands
                .iter()
                .map(Value::tensor)
                .collect::<Result<Vec<_>, _>>()?;
            Ok(on_tensors(cx, op, &tensors)?
                .into_iter()
                .map(Value::from)
                .collect())
        }
    }
}

/// As [`evaluate`] for `If` and `Loop`, but `call(k, arguments)` runs the nested graph
/// `op.bodies()[k]`, so that a backend can use its own compiled form of it. Any other operator is
/// an error.
#[expect(
    clippy::type_complexity,
    reason = "an alias would hide the callback's signature from its callers"
)]
pub fn run_nested(
    op: &Op,
    operands: &[Value],
    largest_tensor: usize,
    run: &Run<'_>,
    call: &mut dyn FnMut(usize, &[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    infer_from_values(op, operands)?;
    match op {
        Op::If { .. } => control::branch(operands, call),
        Op::Loop { body, carried } => control::repeat(
            &Context {
                largest_tensor,
                run: *run,
            },
            body,
            *carried,
            operands,
            call,
        ),
        _ => Err(Error::invalid(format!("{} has no nested graph", op.name()))),
    }
}

fn infer_from_values(op: &Op, operands: &[Value]) -> Result<Vec<Fact>> {
    // An empty optional does not say what it could hold, so a nested graph's own input type stands
    // in.
    let body = op
        .bodies()
        .first()
        .map(|body| body.signature().inputs())
        .unwrap_or_default();
    let fact = |(index, value): (usize, &Value)| match value {
        Value::Tensor(tensor) => tensor.clone().into(),
        Value::Sequence(dtype, _) => Type::Sequence(*dtype).into(),
        _ => match (index + body.len())
            .checked_sub(operands.len())
            .and_then(|index| body.get(index))
        {
            Some(port) if matches!(port.ty(), Type::Optional(_)) => port.ty().clone().into(),
            _ => Type::Optional(Box::new(TensorType::unranked(DType::F32).into())).into(),
        },
    };
    let facts: Vec<Fact> = operands.iter().enumerate().map(fact).collect();
    Ok(op.infer(&facts.iter().collect::<Vec<_>>())?)
}

fn on_values(cx: &Context<'_>, op: &Op, operands: &[Value]) -> Result<Vec<Value>> {
    let results = infer_from_values(op, operands)?;
    match op {
        Op::Sequence(op) => Ok(vec![containers::sequence(cx, *op, operands)?]),
        Op::Optional(op) => Ok(vec![containers::optional(op, operands)?]),
        Op::Custom(op) => custom::run(op, operands, &results),
        _ => Err(unknown(op.name())),
    }
}

pub(crate) fn on_tensors(cx: &Context<'_>, op: &Op, operands: &[&Tensor]) -> Result<Vec<Tensor>> {
    let facts: Vec<Fact> = operands
        .iter()
        .map(|&tensor| tensor.clone().into())
        .collect();
    let results = op.infer(&facts.iter().collect::<Vec<_>>())?;
    let inputs: Vec<Input<'_>> = operands.iter().map(|tensor| Input::new(tensor)).collect();
    match op {
        Op::Probe(probe) => {
            probe.observe(operands[0]);
            return Ok(Vec::new());
        }
        Op::NonZero => return Ok(vec![ordering::non_zero(cx, inputs[0])?]),
        Op::Unique { axis, sorted } => return ordering::unique(cx, *axis, *sorted, inputs[0]),
        Op::NonMaxSuppression { centred } => {
            return Ok(vec![ordering::non_max_suppression(cx, *centred, &inputs)?]);
        }
        _ if op.only_reshapes() => {
            return Ok(vec![
                operands[0].clone().reshape(&fixed_shape(&results[0])?)?,
            ]);
        }
        _ => {}
    }
    let allocate = |fact: &Fact| cx.zeros(fact.dtype(), &fixed_shape(fact)?);
    let mut results = results.iter().map(allocate).collect::<Result<Vec<_>>>()?;
    // The other axes of an empty tensor may be of any size, so no loop may run over them.
    if !results.iter().all(Tensor::is_empty) {
        compute(
            cx,
            op,
            &inputs,
            &mut results
                .iter_mut()
                .map(Output::new)
                .collect::<Result<Vec<_>>>()?,
        )?;
    }
    Ok(results)
}

fn fixed_shape(fact: &Fact) -> Result<Vec<usize>> {
    let too_large =
        || tindra_ir::Error::TooLarge(format!("a result of type {} is too large", fact.ty()));
    Ok(fact.ty().tensor()?.fixed_shape().ok_or_else(too_large)?)
}

/// Fills zeroed results, for operands that have passed the type rule.
fn compute(cx: &Context<'_>, op: &Op, x: &[Input<'_>], results: &mut [Output<'_>]) -> Result<()> {
    let y = &mut results[0];
    match op {
        Op::Unary(op) => elementwise::unary(*op, x[0], y),
        Op::Binary(op) => elementwise::binary(*op, x[0], x[1], y),
        Op::Where => elementwise::select(x[0], x[1], x[2], y),
        Op::Cast(cast) => elementwise::cast(cast, x[0], y),
        Op::BitCast(_) => elementwise::bit_cast(x[0], y),
        Op::Shape => movement::shape(x[0], y),
        Op::Range => elementwise::range(x[0], x[2], y),
        Op::Transpose(permutation) => movement::transpose(permutation, x[0], y),
        Op::Expand => movement::expand(x[0], y),
        Op::Slice => movement::slice(x, y),
        Op::Concat { axis } => movement::concat(*axis, x, y),
        Op::Gather { axis } => indexing::gather(*axis, x[0], x[1], y),
        Op::GatherNd { batch_dims } => indexing::gather_nd(*batch_dims, x[0], x[1], y),
        Op::Reduce(attributes) => reduce::reduce(attributes, x, y),
        Op::MatMul(attributes) => matmul::matmul(cx, attributes, x[0], x[1], y),
        Op::MatMulInteger => matmul::matmul_integer(cx, x, y),
        Op::Conv(conv) => window::conv(cx, conv, x, y),
        Op::Pool(pool) => window::pool(cx, pool, x[0], y),
        Op::Softmax { axis } => normalize::softmax(*axis, x[0], y),
        Op::LayerNorm(norm) => normalize::norm(norm, true, x, y),
        Op::RmsNorm(norm) => normalize::norm(norm, false, x, y),
        Op::Attention(attributes) => attention::attention(cx, attributes, x, y),
        Op::ConvInteger(conv) => window::conv_integer(cx, conv, x, y),
        Op::Quantize(how) => quantize::quantize(how, x, y),
        Op::Dequantize(how) => quantize::dequantize(how, x, y),
        Op::DynamicQuantize => quantize::dynamic_quantize(x[0], results),
        Op::GatherElements { axis } => indexing::gather_elements(*axis, x[0], x[1], y),
        Op::ScatterElements { axis, combine } => indexing::scatter_elements(*axis, *combine, x, y),
        Op::ScatterNd { combine } => indexing::scatter_nd(*combine, x, y),
        Op::Pad(mode) => movement::pad(*mode, x, y),
        Op::Tile => movement::tile(x[0], y),
        Op::ArgExtreme {
            axis,
            greatest,
            last,
        } => ordering::arg_extreme(*axis, *greatest, *last, x[0], y),
        Op::TopK { axis, greatest } => ordering::top_k(*axis, *greatest, x[0], results),
        Op::ArgMaxPool { pool, column_major } => {
            window::arg_max_pool(cx, pool, *column_major, x[0], y)
        }
        Op::ConvTranspose(conv) => window::conv_transpose(cx, conv, x, y),
        Op::Resize(attributes) => resize::resize(cx, attributes, x, y),
        Op::GridSample(sample) => sampling::grid_sample(cx, sample, x[0], x[1], y),
        Op::RoiPool(pool) => sampling::roi_pool(cx, pool, x, y),
        Op::Recurrent(layer) => recurrent::recurrent(cx, layer, x, results),
        Op::Cumulate(cumulate) => reduce::cumulate(cumulate, x[0], x[1], y),
        Op::Det => matmul::det(cx, x[0], y),
        Op::Dft { inverse, onesided } => fourier::dft(cx, *inverse, *onesided, x, y),
        Op::Random(attributes) => random::random(attributes, y),
        _ => Err(unknown(op.name())),
    }
}

/// The error for an operator, or a kind of one, that is newer than this crate.
pub fn unknown(name: &str) -> Error {
    Error::Unsupported(format!("the interpreter has no {name}"))
}
