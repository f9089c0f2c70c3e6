//! The CPU backend's kernels on one thread, each as a graph of one node. Throughput counts the
//! plain algorithm's operations, so `Gelem/s` reads as GFLOP/s; for kernels that only move data it
//! counts bytes.
#![allow(missing_docs)]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use tindra::backend::{Backend, CompileOptions, Run};
use tindra::ir::op::{Attention, Conv, Norm, Padding, Pool, PoolOp, Quantization, UnaryOp, Window};
use tindra::ir::{Builder, Graph, Op, Result, TensorType, ValueId};
use tindra::{Cpu, DType, Tensor, Value};

const ALL_BITS: u32 = !0;
/// The bits of an `f32` that a `bf16` has.
const BF16_BITS: u32 = 0xffff_0000;

/// Evenly spread numbers from -1 to 1, times `scale`, with only the bits in `mask`.
fn floats(shape: &[usize], scale: f32, mask: u32) -> Tensor {
    let number = |index: usize| {
        (index as u32).wrapping_mul(2_654_435_761) as i32 as f32 / i32::MAX as f32 * scale
    };
    let elements =
        (0..shape.iter().product()).map(|index| f32::from_bits(number(index).to_bits() & mask));
    Tensor::from_vec(shape, elements.collect()).expect("the shape fits")
}

#[derive(Default)]
struct Case {
    builder: Builder,
    inputs: Vec<Value>,
}

impl Case {
    fn feed(&mut self, tensor: Tensor) -> Result<ValueId> {
        let input = self
            .builder
            .input(&self.inputs.len().to_string(), TensorType::from(&tensor))?;
        self.inputs.push(tensor.into());
        Ok(input)
    }

    fn input(&mut self, shape: &[usize]) -> Result<ValueId> {
        self.feed(floats(shape, 1.0, ALL_BITS))
    }

    /// Runs a node on a square channels-last image, as it finds one in the middle of a network.
    fn on_image(
        &mut self,
        op: Op,
        side: usize,
        channels: usize,
        weights: Option<Tensor>,
    ) -> Result<ValueId> {
        let stored = self.input(&[1, side, side, channels])?;
        let mut operands = vec![self.builder.transpose(stored, &[0, 3, 1, 2])?];
        if let Some(weights) = weights {
            operands.push(self.builder.constant(weights)?);
        }
        let result = self.builder.add(op, &operands)?;
        self.builder.transpose(result, &[0, 2, 3, 1])
    }

    /// As [`Self::on_image`], in the quantized form, with weights of the full range.
    fn on_int8_image(
        &mut self,
        op: Op,
        side: usize,
        channels: usize,
        weights: &Tensor,
    ) -> Result<ValueId> {
        let quantization = Quantization::along(0);
        let stored = self.feed(Tensor::zeros(DType::I8, &[1, side, side, channels])?)?;
        let integers = weights
            .as_slice::<f32>()?
            .iter()
            .map(|weight| (127.0 * weight.powi(5)) as i8)
            .collect();
        let builder = &mut self.builder;
        let scale = builder.scalar(DType::F32, 0.01)?;
        let zero = builder.constant(Tensor::scalar(0i8))?;
        let image = builder.transpose(stored, &[0, 3, 1, 2])?;
        let weights = builder.constant(Tensor::from_vec(weights.shape(), integers)?)?;
        let [image, weights] = [image, weights]
            .map(|bytes| builder.add(Op::Dequantize(quantization), &[bytes, scale, zero]));
        let real = builder.add(op, &[image?, weights?])?;
        let bytes = builder.add(Op::Quantize(quantization), &[real, scale, zero])?;
        builder.transpose(bytes, &[0, 2, 3, 1])
    }

    fn of(build: impl FnOnce(&mut Self) -> Result<ValueId>) -> (Graph, Vec<Value>) {
        let mut case = Self::default();
        let result = build(&mut case).expect("the nodes are valid");
        case.builder.output("y", result).expect("the name is free");
        let graph = case.builder.finish().expect("the graph is valid");
        (graph, case.inputs)
    }
}

fn time(
    c: &mut Criterion,
    name: &str,
    work: Throughput,
    build: impl FnOnce(&mut Case) -> Result<ValueId>,
) {
    let (graph, inputs) = Case::of(build);
    let mut runner = Cpu::new()
        .compile(graph, &CompileOptions::default())
        .expect("it compiles")
        .runner();
    let mut outputs = [Value::None];
    c.benchmark_group("kernels")
        .throughput(work)
        .bench_function(name, |b| {
            b.iter(|| {
                runner
                    .run(&inputs, &mut outputs, &Run::default())
                    .expect("it runs")
            });
        });
}

/// Each counts as two operations.
fn multiply_adds(count: usize) -> Throughput {
    Throughput::Elements(2 * count as u64)
}

fn linear(case: &mut Case, rows: usize, weights: Tensor) -> Result<ValueId> {
    let x = case.input(&[rows, weights.shape()[0]])?;
    let weights = case.builder.constant(weights)?;
    case.builder.matmul(x, weights)
}

fn matrices(c: &mut Criterion) {
    for (m, k, n) in [
        (128, 768, 3072),
        (128, 3072, 768),
        (16, 384, 1536),
        (1, 576, 49152),
    ] {
        for (format, mask) in [("f32", ALL_BITS), ("bf16", BF16_BITS)] {
            let name = format!("matmul/{m}x{k}x{n}/{format}");
            let work = multiply_adds(m * k * n);
            time(c, &name, work, |case| {
                linear(case, m, floats(&[k, n], 1.0, mask))
            });
        }
    }
    for spread in [32.0, 127.0] {
        time(
            c,
            &format!("int8/128x384x1536/weights_to_{spread}"),
            multiply_adds(128 * 384 * 1536),
            |case| {
                let weights = floats(&[384 * 1536], spread, ALL_BITS)
                    .to_floats()?
                    .into_iter()
                    .map(|x| x as i8)
                    .collect();
                let constants = [
                    Tensor::from_vec(&[384, 1536], weights)?,
                    Tensor::scalar(3u8),
                    Tensor::scalar(0i8),
                ];
                let mut operands = vec![case.feed(Tensor::zeros(DType::U8, &[128, 384])?)?];
                for constant in constants {
                    operands.push(case.builder.constant(constant)?);
                }
                case.builder.add(Op::MatMulInteger, &operands)
            },
        );
    }
    for (heads, length, depth) in [(12, 128, 64), (6, 1500, 64)] {
        time(
            c,
            &format!("attention/{heads}x{length}x{depth}"),
            multiply_adds(2 * heads * length * length * depth),
            |case| {
                let x = case.input(&[1, heads, length, depth])?;
                case.builder
                    .add(Op::Attention(Attention::new(0.125)), &[x, x, x])
            },
        );
    }
}

fn same_size(stride: usize) -> Window {
    let mut window = Window::default();
    (window.strides, window.padding) = (vec![stride; 2], Padding::SameUpper);
    window
}

fn convolutions(c: &mut Criterion) {
    // Image side, input channels, filters, kernel side, stride and groups.
    let layers = [
        (224, 3, 64, 7, 2, 1),
        (56, 64, 64, 3, 1, 1),
        (7, 512, 512, 3, 1, 1),
        (28, 128, 256, 3, 2, 1),
        (56, 64, 256, 1, 1, 1),
        (56, 144, 144, 3, 1, 144),
        (14, 384, 384, 7, 1, 384),
    ];
    for (side, channels, filters, kernel, stride, groups) in layers {
        let name = format!(
            "conv/{side}x{side}x{channels}_to_{filters}/{kernel}x{kernel}_by_{stride}_in_{groups}"
        );
        let weights = floats(&[filters, channels / groups, kernel, kernel], 1.0, ALL_BITS);
        let work = multiply_adds(side * side / stride / stride * weights.len());
        let op = Op::Conv(Conv::new(same_size(stride), groups));
        time(c, &format!("int8/{name}"), work.clone(), |case| {
            case.on_int8_image(op.clone(), side, channels, &weights)
        });
        time(c, &name, work, |case| {
            case.on_image(op, side, channels, Some(weights))
        });
    }
    // These two must take the same time.
    for (name, scale) in [("normal", 1.0), ("subnormal", 1e-40)] {
        let weights = floats(&[64, 64, 1, 1], scale, ALL_BITS);
        time(
            c,
            &format!("conv/{name}_weights"),
            multiply_adds(28 * 28 * weights.len()),
            |case| case.on_image(Op::Conv(Conv::new(same_size(1), 1)), 28, 64, Some(weights)),
        );
    }
}

fn passes(c: &mut Criterion) {
    let ops = [
        Op::Unary(UnaryOp::Gelu),
        Op::Softmax { axis: 1 },
        Op::LayerNorm(Norm::new(1, 1e-5)),
        Op::Transpose(vec![1, 0]),
    ];
    for op in ops {
        time(
            c,
            &format!("pass/{}", op.name()),
            Throughput::Bytes(2 * 4 * 128 * 768),
            |case| {
                let x = case.input(&[128, 768])?;
                case.builder.add(op.clone(), &[x])
            },
        );
    }
    time(
        c,
        "pass/MaxPool",
        Throughput::Bytes(4 * 64 * (112 * 112 + 56 * 56)),
        |case| {
            case.on_image(
                Op::Pool(Pool::new(PoolOp::Max, &[3, 3], same_size(2))),
                112,
                64,
                None,
            )
        },
    );
}

/// Compiling is mostly packing.
fn compiling(c: &mut Criterion) {
    let (graph, _) = Case::of(|case| linear(case, 128, floats(&[2048, 2048], 1.0, ALL_BITS)));
    c.benchmark_group("compile")
        .throughput(Throughput::Bytes(4 * 2048 * 2048))
        .bench_function("pack_weights", |b| {
            b.iter(|| {
                Cpu::new()
                    .compile(graph.clone(), &CompileOptions::default())
                    .expect("it compiles")
            });
        });
}

criterion_group!(benches, matrices, convolutions, passes, compiling);
criterion_main!(benches);
